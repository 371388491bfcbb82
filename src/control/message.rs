//! The messages on a control link.

use bytemuck::{Pod, Zeroable, bytes_of, pod_collect_to_vec, try_pod_read_unaligned};
use oxccl_backend::{Error, ErrorKind};

use crate::config::backends::shm::{Absence, Entry};
use crate::config::backends::tcp::MAX_MESSAGE;
use crate::config::format::printable;
use crate::control::election::Liveness;

pub(super) enum Message {
    Failure(Error),
    Died(usize),
    /// The link will end, and that is no death.
    Goodbye(Absence),
    Query,
    Answer(Record),
    /// The sender's vote in an election.
    Vote(Vec<u8>),
    /// The sender saw this rank's link end in order, which has shown this much.
    Witness(usize, Liveness),
    /// After a goodbye: the sender will send no more data, though its process may live a while yet.
    Closed,
}

/// Cuts the error's message so that the result has at most `limit` bytes.
pub(crate) fn encode_error(error: &Error, limit: usize) -> Vec<u8> {
    let message = &error.message()[..error.message().floor_char_boundary(limit - 1)];
    [&[error.kind() as u8][..], message.as_bytes()].concat()
}

pub(crate) fn decode_error(body: &[u8]) -> Option<Error> {
    let (&kind, message) = body.split_first()?;
    Some(Error::new(ErrorKind::from_code(kind), printable(message)))
}

/// A rank's answer to a query.
#[derive(Clone, Default)]
pub(crate) struct Record {
    pub state: State,
    /// Its last collectives, the latest first.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct State {
    /// The number of its last collective.
    pub started: u64,
    /// The code of what it has long been waiting for.
    pub blame: u64,
    /// Its last send or receive.
    pub last_transfer: Entry,
    /// Of its sends to the asker, and its receives from it.
    pub refused: [Refusals; 2],
}

/// The numbers of the last calls on a channel that were refused in a row. Earlier ones do not matter: the
/// call that followed them has shown the disagreement.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Refusals {
    first: u64,
    last: u64,
}

impl Refusals {
    pub fn add(&mut self, call: u64) {
        if self.last == 0 || call != self.last + 1 {
            self.first = call;
        }
        self.last = call;
    }

    /// The refused call that is closest to `call`, or 0.
    pub fn nearest(self, call: u64) -> u64 {
        call.max(self.first).min(self.last)
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Failure(error) => (1, encode_error(error, MAX_MESSAGE - 1)),
            Self::Died(rank) => (2, bytes_of(rank).to_vec()),
            Self::Goodbye(absence) => (3, vec![u8::from(*absence == Absence::Exited)]),
            Self::Query => (4, Vec::new()),
            Self::Answer(record) => {
                (5, [bytes_of(&record.state), bytemuck::cast_slice(&record.entries)].concat())
            }
            Self::Vote(vote) => (6, vote.clone()),
            Self::Witness(rank, Liveness::GoneAndHeard) => (7, bytes_of(rank).to_vec()),
            Self::Witness(rank, _) => (8, bytes_of(rank).to_vec()),
            Self::Closed => (9, Vec::new()),
        };
        [&[kind][..], &body].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (kind, body) = bytes.split_first()?;
        Some(match (kind, body) {
            (1, _) => Self::Failure(decode_error(body)?),
            (2, _) => Self::Died(try_pod_read_unaligned(body).ok()?),
            (3, [0]) => Self::Goodbye(Absence::Left),
            (3, [1]) => Self::Goodbye(Absence::Exited),
            (4, []) => Self::Query,
            (5, _) => {
                let (state, entries) = body.split_at_checked(size_of::<State>())?;
                Self::Answer(Record {
                    state: bytemuck::pod_read_unaligned(state),
                    entries: pod_collect_to_vec(entries),
                })
            }
            (6, _) => Self::Vote(body.into()),
            (7, _) => Self::Witness(try_pod_read_unaligned(body).ok()?, Liveness::GoneAndHeard),
            (8, _) => Self::Witness(try_pod_read_unaligned(body).ok()?, Liveness::GoneInOrder),
            (9, []) => Self::Closed,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_journal_and_a_long_error_fit_in_a_message() {
        let entries: Vec<Entry> =
            (0..crate::config::backends::shm::Journal::DEPTH).map(|call| [call, 1, 2]).collect();
        let record = Record { state: State { started: 7, ..State::default() }, entries: entries.clone() };
        let failure = Message::Failure(Error::new(ErrorKind::System, "é".repeat(MAX_MESSAGE)));
        let sent = [Message::Answer(record), failure].map(|message| message.encode());
        assert!(sent.iter().all(|bytes| bytes.len() <= MAX_MESSAGE));
        let Some(Message::Answer(record)) = Message::decode(&sent[0]) else { panic!("no answer") };
        assert_eq!((record.state.started, record.entries), (7, entries));
    }

    #[test]
    fn refusals_cover_only_their_last_run() {
        let mut refusals = Refusals::default();
        assert_eq!(refusals.nearest(1), 0);
        [2, 4, 5].into_iter().for_each(|call| refusals.add(call));
        assert_eq!([3, 4, 5, 6].map(|call| refusals.nearest(call)), [4, 4, 5, 5]);
    }
}
