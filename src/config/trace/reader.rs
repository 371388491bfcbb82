//! Reading one rank's trace.

use std::collections::BTreeMap;

use bytemuck::pod_read_unaligned;
use oxccl_backend::{Result, error};

use super::format::{Event, Header, MAGIC, MAX_BYTES, NUMBER_BITS, Record, TAGGED_QUEUE, VERSION};
use crate::MAX_RANKS;
use crate::config::format::{pretty_size, printable};
use crate::plan::call::Signature;

const STEPS: [(Event, &str); 9] = [
    (Event::Wait, "wait for peers"),
    (Event::Copy, "copy"),
    (Event::Reduce, "reduce"),
    (Event::Send, "post send"),
    (Event::Receive, "post receive"),
    (Event::Convert, "convert"),
    (Event::AwaitReaders, "wait for readers"),
    (Event::AwaitTransfers, "wait for transfers"),
    (Event::AwaitStream, "wait for the stream"),
];

/// One rank's trace of one communicator. Times are nanoseconds since 1970, by its host's clock, and are
/// below 2^62.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recording {
    /// The same random number on all its ranks.
    pub communicator: u64,
    /// The rank that wrote it.
    pub rank: usize,
    /// How many ranks there were.
    pub size: usize,
    /// The name of the host.
    pub host: String,
    /// Recordings in which this is equal share a clock.
    pub clock: String,
    /// The id of the process.
    pub process: u32,
    /// The rank left in good order. If not, it was killed, exited with the communicator alive, or still runs.
    pub is_closed: bool,
    /// Its earliest calls have been overwritten, or the file has been cut short.
    pub is_partial: bool,
    /// In the order in which they started.
    pub calls: Vec<Call>,
}

/// An operation queue: a sequence of calls, each of which starts when the one before has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
#[doc(alias = "queue")]
pub enum Lane {
    Collectives,
    SendsTo(usize),
    ReceivesFrom(usize),
    /// All tagged sends and receives, which may overlap.
    Tagged,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum Outcome {
    Succeeded,
    Failed,
    Unfinished,
}

/// A collective, a send or a receive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The queue that it ran in.
    pub lane: Lane,
    /// Its sequence number in that queue, from 1.
    pub number: u64,
    /// Such as `all_reduce(count=4, type=f32, op=sum)`.
    pub description: String,
    /// It synchronises the ranks: none can finish it before all have started it.
    pub is_meeting: bool,
    /// When the engine started it.
    pub start: i64,
    /// When it was ready to run. This is after `start` if it waited for earlier work in a stream.
    pub arrival: i64,
    /// When it ended, or else when its last step did.
    pub end: i64,
    /// Whether it succeeded.
    pub outcome: Outcome,
    /// Its steps, in order.
    pub steps: Vec<Step>,
}

/// A part of a call. Work on a device shows as the time that it took to enqueue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Such as `reduce`.
    pub name: &'static str,
    /// When it began.
    pub start: i64,
    /// When it ended.
    pub end: i64,
    /// What it moved.
    pub bytes: u64,
    /// The other end of a transfer.
    pub peer: Option<usize>,
}

impl Recording {
    /// Reads the contents of a file. A rank may have been killed as it wrote.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let (header, ring) = check(file)?;
        let text = |field: &[u8]| printable(field.split(|&byte| byte == 0).next().unwrap_or_default());
        let (size, present) = (header.size as usize, (ring.len() / size_of::<Record>()) as u64);
        // The entry after the last record may be half overwritten.
        let first = header.written.saturating_sub(header.capacity - 1);
        let mut recording = Self {
            communicator: header.communicator,
            rank: header.rank as usize,
            size,
            host: text(&header.host),
            clock: text(&header.boot),
            process: header.process,
            is_closed: header.is_closed == 1,
            is_partial: first > 0 || present < header.written.min(header.capacity),
            calls: Vec::new(),
        };
        // The entries that the file still has, from the oldest record on.
        let (oldest, kept) = (first % header.capacity, header.written - first);
        let indices = (oldest..present.min(oldest + kept))
            .chain(0..present.min((oldest + kept).saturating_sub(header.capacity)));
        let mut open = BTreeMap::new();
        for index in indices {
            let record: Record =
                pod_read_unaligned(&ring[index as usize * size_of::<Record>()..][..size_of::<Record>()]);
            let time = (record.time as i64).saturating_add(header.to_wall_clock).clamp(0, (1 << 62) - 1);
            recording.add(record, time, &mut open);
        }
        Ok(recording)
    }

    /// `open` has the index of each unfinished call. A record that fits no call is ignored.
    fn add(
        &mut self,
        Record { key, details, .. }: Record,
        time: i64,
        open: &mut BTreeMap<(Lane, u64), usize>,
    ) {
        let (event, number) = (key as u8, key >> (u64::BITS - NUMBER_BITS));
        let lane = match (key >> 8) as u16 as usize {
            0 => Lane::Collectives,
            TAGGED_QUEUE => Lane::Tagged,
            queue if queue % 2 == 1 => Lane::SendsTo(queue / 2),
            queue => Lane::ReceivesFrom(queue / 2 - 1),
        };
        if event == Event::Start as u8 {
            let (_, signature) = Signature::from_entry([0, details[0], details[1]]);
            let (description, is_meeting) = (signature.to_string(), signature.is_meeting());
            let (outcome, steps) = (Outcome::Unfinished, Vec::new());
            open.insert((lane, number), self.calls.len());
            return self.calls.push(Call {
                lane,
                number,
                description,
                is_meeting,
                start: time,
                arrival: time,
                end: time,
                outcome,
                steps,
            });
        }
        let Some(call) = open.get(&(lane, number)).map(|&index| &mut self.calls[index]) else {
            return;
        };
        let (start, end) = (call.end, time.max(call.end));
        call.end = end;
        if event == Event::AwaitStream as u8 {
            call.arrival = end;
        }
        if let Some(&(_, name)) = STEPS.iter().find(|(known, _)| *known as u8 == event) {
            let peer = details[1].checked_sub(1).map(|peer| peer as usize);
            call.steps.push(Step { name, start, end, bytes: details[0], peer });
        } else if event == Event::Success as u8 || event == Event::Failure as u8 {
            call.outcome = if event == Event::Success as u8 { Outcome::Succeeded } else { Outcome::Failed };
            open.remove(&(lane, number));
        }
    }
}

fn check(file: &[u8]) -> Result<(Header, &[u8])> {
    if file.len() > MAX_BYTES {
        return Err(error!(InvalidArgument, "a trace has at most {}", pretty_size(MAX_BYTES)));
    }
    if file.len() < size_of::<Header>() && MAGIC.starts_with(&file[..file.len().min(MAGIC.len())])
        || file.starts_with(&[0; MAGIC.len()])
    {
        return Err(error!(
            InvalidArgument,
            "it has no whole header: it is cut short, or its rank died at once"
        ));
    }
    let Some((header, ring)) =
        file.split_at_checked(size_of::<Header>()).filter(|_| file.starts_with(&MAGIC))
    else {
        return Err(error!(InvalidArgument, "it is not a trace of oxccl's"));
    };
    let header @ Header { version, rank, size, capacity, .. } = pod_read_unaligned(header);
    if version != VERSION {
        return Err(error!(
            InvalidArgument,
            "it has format {version}, and this version of oxccl reads format {VERSION}"
        ));
    }
    if rank >= size
        || size as usize > MAX_RANKS
        || !(2..=(MAX_BYTES / size_of::<Record>()) as u64).contains(&capacity)
    {
        return Err(error!(InvalidArgument, "its header is damaged"));
    }
    Ok((header, &ring[..ring.len().min(capacity as usize * size_of::<Record>())]))
}
