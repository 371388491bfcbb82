//! Checks of the private parsers here, for `fuzz/targets`.

use std::time::Duration;

use super::message::Message;
use crate::control::election::{Election, Vote};

const SIZE: usize = 5;

/// Any vote among these messages, each behind a byte for its length, is safe to act on.
pub fn control_link(mut data: &[u8]) {
    let mut whole = Vec::new();
    while let Some(bytes) = data.split_off_first().and_then(|&length| data.split_off(..usize::from(length))) {
        whole.extend(Message::decode(bytes));
    }
    assert!(whole.iter().all(|message| Message::decode(&message.encode()).is_some()));

    let mut election = Election::new(0, SIZE, Duration::from_millis(30));
    for (index, message) in whole.iter().enumerate() {
        let Message::Vote(notice) = message else { continue };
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
