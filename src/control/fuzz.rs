//! Checks of the private parsers here, for `fuzz/targets`.

use std::time::Duration;

use super::message::Message;
use crate::control::election::{Election, Vote};
use crate::control::wire::frame::{Arrived, Reader};

const SIZE: usize = 5;

/// The same messages come out however the bytes are cut, and any vote among them is safe to act on.
pub fn control_link(data: &[u8]) {
    let whole = read_all([data].into_iter());
    let encoded = |messages: &[Message]| messages.iter().map(Message::encode).collect::<Vec<_>>();
    assert_eq!(encoded(&whole), encoded(&read_all(data.chunks(3))));

    let mut election = Election::new(0, SIZE, Duration::from_millis(30));
    for (index, message) in whole.iter().enumerate() {
        let Message::Notice(notice) = message else { continue };
        let Some(vote) = Vote::decode(notice, SIZE) else { continue };
        assert_eq!(&vote.encode(), notice);
        election.hear(1 + index % (SIZE - 1), vote);
        match election.step(Duration::from_millis(10), &mut || Ok(Vec::new())) {
            Ok(None) => _ = election.news(),
            Ok(Some(plan)) => return assert!(plan.members().iter().all(|&rank| rank < SIZE)),
            Err(_) => return,
        }
    }
}

fn read_all<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<Message> {
    let (mut reader, mut messages) = (Reader::default(), Vec::new());
    for mut piece in pieces.map(Arrived) {
        loop {
            match Message::read(&mut reader, &mut piece) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return messages,
            }
        }
    }
    messages
}
