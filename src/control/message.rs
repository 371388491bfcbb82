//! What control threads say to each other.

use std::io::{self, Read};

use crate::config::backends::shm::{Absence, Entry};
use bytemuck::{Pod, Zeroable, bytes_of, pod_collect_to_vec, try_pod_read_unaligned};
use oxccl_backend::Error;
use oxccl_backend::transport::Key;

use crate::control::election::Liveness;
use crate::control::wire::frame::{self, Reader};
use crate::control::wire::{Proof, Purpose};

const MAX_BODY: usize = 4096;

pub(super) enum Message {
    Hello(Hello),
    Failure(Error),
    Died(usize),
    /// The link will end, and that is no death.
    Goodbye(Absence),
    Question,
    Answer(Record),
    /// The sender's vote in an election.
    Notice(Vec<u8>),
    /// The sender saw this rank's link end in order, which has shown this much.
    Witness(usize, Liveness),
    /// After a goodbye: the sender will send no more data, though its process may live a while yet.
    Closed,
}

/// The first message of whoever dialled.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub rank: u32,
    /// 1 for a link between neighbours, 0 for one made to ask.
    pub is_standing: u32,
    proof: [u8; 32],
}

impl Hello {
    pub fn new(key: &Key, rank: usize, to: usize, is_standing: bool) -> Self {
        let hello = Self { rank: rank as u32, is_standing: is_standing.into(), proof: [0; 32] };
        Self { proof: hello.prove(key, to).bytes(), ..hello }
    }

    pub fn is_genuine(&self, key: &Key, to: usize) -> bool {
        self.prove(key, to).matches(&self.proof)
    }

    fn prove(&self, key: &Key, to: usize) -> Proof {
        Proof::new(key, Purpose::Control, bytes_of(&[self.rank, self.is_standing, to as u32]), &[])
    }
}

/// What a rank tells one that asks.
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

/// The numbers of the last calls on a lane that were refused in a row. Earlier ones do not matter: the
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
            Self::Hello(hello) => (0, bytes_of(hello).to_vec()),
            Self::Failure(error) => (1, frame::encode_error(error, MAX_BODY)),
            Self::Died(rank) => (2, bytes_of(rank).to_vec()),
            Self::Goodbye(absence) => (3, vec![u8::from(*absence == Absence::Exited)]),
            Self::Question => (4, Vec::new()),
            Self::Answer(record) => {
                (5, [bytes_of(&record.state), bytemuck::cast_slice(&record.entries)].concat())
            }
            Self::Notice(notice) => (6, notice.clone()),
            Self::Witness(rank, Liveness::GoneAndHeard) => (7, bytes_of(rank).to_vec()),
            Self::Witness(rank, _) => (8, bytes_of(rank).to_vec()),
            Self::Closed => (9, Vec::new()),
        };
        frame::encode(kind, &body)
    }

    /// The next message on `stream`, if all of it has come.
    pub fn read(reader: &mut Reader, stream: &mut dyn Read) -> io::Result<Option<Self>> {
        let frame = reader.next(stream, &|_| Some(MAX_BODY))?;
        frame.map(|(kind, body)| Self::parse(kind, &body).ok_or_else(frame::gibberish)).transpose()
    }

    fn parse(kind: u8, body: &[u8]) -> Option<Self> {
        Some(match (kind, body) {
            (0, _) => Self::Hello(try_pod_read_unaligned(body).ok()?),
            (1, _) => Self::Failure(frame::decode_error(body)?),
            (2, _) => Self::Died(try_pod_read_unaligned(body).ok()?),
            (3, [0]) => Self::Goodbye(Absence::Left),
            (3, [1]) => Self::Goodbye(Absence::Exited),
            (4, []) => Self::Question,
            (5, _) => {
                let (state, entries) = body.split_at_checked(size_of::<State>())?;
                Self::Answer(Record {
                    state: bytemuck::pod_read_unaligned(state),
                    entries: pod_collect_to_vec(entries),
                })
            }
            (6, _) => Self::Notice(body.into()),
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
    use crate::control::wire::frame::Arrived;

    #[test]
    fn a_full_journal_arrives_whole_a_byte_at_a_time() {
        let entries: Vec<Entry> =
            (0..crate::config::backends::shm::Journal::DEPTH).map(|call| [call, 1, 2]).collect();
        let record = Record { state: State { started: 7, ..State::default() }, entries: entries.clone() };
        let (sent, mut reader) = (Message::Answer(record).encode(), Reader::default());
        let mut read = |byte| Message::read(&mut reader, &mut Arrived(&[byte])).unwrap();
        let (&last, early) = sent.split_last().unwrap();
        assert!(early.iter().all(|&byte| read(byte).is_none()));
        let Some(Message::Answer(record)) = read(last) else { panic!("no answer") };
        assert_eq!((record.state.started, record.entries), (7, entries));
    }

    #[test]
    fn refusals_cover_only_their_last_run() {
        let mut refusals = Refusals::default();
        assert_eq!(refusals.nearest(1), 0);
        [2, 4, 5].into_iter().for_each(|call| refusals.add(call));
        assert_eq!([3, 4, 5, 6].map(|call| refusals.nearest(call)), [4, 4, 5, 5]);
    }

    #[test]
    fn a_long_or_unknown_frame_is_refused_at_once() {
        for header in [[1, 1, 16, 0, 0], [1, 0xff, 0xff, 0xff, 0xff], [99, 0, 0, 0, 0]] {
            assert!(Message::read(&mut Reader::default(), &mut Arrived(&header)).is_err());
        }
    }

    #[test]
    fn a_hello_is_good_for_one_key_and_one_receiver() {
        let hello = Hello::new(&[1; 16], 3, 2, true);
        assert!(hello.is_genuine(&[1; 16], 2));
        assert!(!hello.is_genuine(&[1; 16], 1) && !hello.is_genuine(&[2; 16], 2));
        assert!(!Hello { rank: 4, ..hello }.is_genuine(&[1; 16], 2));
    }
}
