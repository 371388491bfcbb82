//! Why a track is not moving: ranks that disagree, have gone, or are late.

use std::time::{Duration, Instant};

use oxccl_backend::{DataType, Error, Result, error};
use oxccl_shm::{Journal, Segment, Stamp};

use super::track::Track;
use super::{Channel, Context, Progress};
use crate::call::{Call, Signature};
use crate::log::{Level, log};
use crate::words::{list, pretty_duration};

/// How often a waiting rank looks at its peers.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Reading the time costs as much as a poll, so it is read once in this many.
const POLLS_BETWEEN_READINGS: u32 = 256;

/// A longer gap means that this rank was itself suspended, which is not its peers' fault.
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// A wait this long is worth a warning, even if it is allowed.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) struct Tick {
    length: Duration,
    timeout: Duration,
}

pub(super) struct Clock {
    polls: u32,
    last_tick: Instant,
    timeout: Duration,
}

impl Clock {
    pub fn new(timeout: Duration) -> Self {
        Self { polls: 0, last_tick: Instant::now(), timeout }
    }

    /// Counts a poll, and says whether it is time to examine the tracks.
    #[inline]
    pub fn tick(&mut self, drowsy: bool) -> Option<Tick> {
        self.polls = self.polls.wrapping_add(1);
        if !drowsy && !self.polls.is_multiple_of(POLLS_BETWEEN_READINGS) {
            return None;
        }
        let now = Instant::now();
        let length = now - self.last_tick;
        (length >= TICK / 2).then(|| {
            self.last_tick = now;
            Tick { length: length.min(LONGEST_TICK), timeout: self.timeout }
        })
    }
}

/// For how long a track has not moved. `None` if it has moved since the last tick.
#[derive(Default)]
pub(super) struct Stall(Option<Duration>);

impl Stall {
    #[inline]
    pub fn end(&mut self) {
        self.0 = None;
    }
}

/// Fails if the track's first job can never finish, or has waited too long.
#[cold]
pub(super) fn examine(track: &mut Track, context: &mut Context, tick: Tick) -> Result<Progress> {
    let before = track.stall.0;
    let stalled = before.map_or(Duration::ZERO, |stalled| stalled + tick.length);
    track.stall.0 = Some(stalled);
    let Some(before) = before else { return Ok(Progress::Blocked) };

    let obstacle = find_obstacle(track, &context.segment);
    // A peer may have done its part just before it left.
    let progress = track.poll(context)?;
    let segment = &*context.segment;
    match (progress, obstacle) {
        (Progress::Moved | Progress::Finished, _) => return Ok(progress),
        (Progress::Blocked, Err(error)) => return Err(error),
        _ => {}
    }
    let awaited = || match progress {
        Progress::AwaitingDevice => "its device".into(),
        _ => late_ranks(track, segment),
    };
    let rank = segment.rank();
    if stalled >= tick.timeout {
        let (timeout, call, awaited) = (pretty_duration(tick.timeout), own_call(track, segment), awaited());
        return Err(error!(
            Timeout,
            "rank {rank} timed out after {timeout} (OXCCL_TIMEOUT) in {call}, waiting for {awaited}"
        ));
    }
    if before < LONG_WAIT && LONG_WAIT <= stalled {
        let (warning, call) = (pretty_duration(LONG_WAIT), own_call(track, segment));
        log!(Level::Warn, "rank {rank} has waited {warning} in {call}, for {}", awaited());
    }
    Ok(progress)
}

fn find_obstacle(track: &Track, segment: &Segment) -> Result<()> {
    let channel = track.executor.channel;
    match channel {
        Channel::Collective => compare_journals(segment)?,
        Channel::To(peer) if channel.ring(segment, peer).refused_receive().get() == track.calls => {
            return Err(refused_counterpart(track, segment, peer, "receive"));
        }
        Channel::From(peer) if channel.ring(segment, peer).refused_send().get() == track.calls => {
            return Err(refused_counterpart(track, segment, peer, "send"));
        }
        _ => {}
    }
    let owes_work = |rank| channel != Channel::Collective || segment.journal(rank).finished() < track.calls;
    let absent = channel
        .peers(segment, channel.ranks(segment))
        .filter_map(|rank| Some((segment.absence(rank)?, rank)));
    // A death comes first: those who left may have left because of it.
    match absent.filter(|&(_, rank)| owes_work(rank)).min() {
        Some((absence, lost)) => {
            let (rank, call) = (segment.rank(), own_call(track, segment));
            Err(error!(RankLost, "rank {lost} {absence}, but is needed for {call} (noticed by rank {rank})"))
        }
        None => Ok(()),
    }
}

fn refused_counterpart(track: &Track, segment: &Segment, peer: usize, counterpart: &str) -> Error {
    let (rank, call) = (segment.rank(), own_call(track, segment));
    error!(Mismatch, "rank {rank} is in {call}, but the {counterpart} of rank {peer} had an invalid argument")
}

/// Fails if any peer's collectives so far differ from this rank's.
#[cold]
pub(super) fn compare_journals(segment: &Segment) -> Result<()> {
    (0..segment.ranks()).find_map(|peer| first_difference(segment, peer)).map_or(Ok(()), Err)
}

fn first_difference(segment: &Segment, peer: usize) -> Option<Error> {
    let (low, high) = (segment.rank().min(peer), segment.rank().max(peer));
    let journals = [low, high].map(|rank| segment.journal(rank));
    let both_reached = journals[0].started().min(journals[1].started());
    let differing = (1..=both_reached).rev().take(Journal::DEPTH as usize).map_while(|call| {
        let (first_history, first) = Signature::from_entry(journals[0].entry(call)?);
        let (second_history, second) = Signature::from_entry(journals[1].entry(call)?);
        (first_history != second_history).then_some((call, first, second))
    });
    Some(match differing.last()? {
        (call, first, second) if first != second => error!(
            Mismatch,
            "ranks disagree about collective {call}: rank {low} made {first}, but rank {high} made {second}"
        ),
        (call, ..) => {
            error!(Mismatch, "rank {low} and rank {high} disagreed about a collective before number {call}")
        }
    })
}

/// Explains why the stamp on a message from `peer` is not the one expected.
#[cold]
pub(super) fn mismatch(
    segment: &Segment,
    channel: Channel,
    peer: usize,
    ours: Stamp,
    theirs: Stamp,
) -> Error {
    let rank = segment.rank();
    if channel == Channel::Collective {
        return first_difference(segment, peer).unwrap_or_else(|| {
            let [ours, theirs] = [rank, peer].map(|rank| last_collective(segment, rank));
            error!(
                Mismatch,
                "ranks are out of step: rank {rank} is in {ours}, but rank {peer} is in {theirs}"
            )
        });
    }
    let (send, receive) = (lane_call(Channel::To(rank), theirs), lane_call(Channel::From(peer), ours));
    let hint =
        if ours.digest == theirs.digest { "" } else { "; a call with an invalid argument has a number too" };
    error!(Mismatch, "ranks disagree: rank {peer} made {send}, but rank {rank} made {receive}{hint}")
}

/// The count and type of a send or receive, which both ends must share.
#[inline]
pub(super) fn lane_note(call: &Call) -> u64 {
    (call.count as u64) << 8 | call.data_type as u64
}

fn lane_call(channel: Channel, stamp: Stamp) -> String {
    let (name, role, peer) = match channel {
        Channel::From(peer) => ("recv", "from", peer),
        Channel::To(peer) => ("send", "to", peer),
        Channel::Collective => unreachable!("collectives are in the journal"),
    };
    let data_type = DataType::ALL.get(stamp.note as u8 as usize).map_or("?", |data_type| data_type.name());
    format!("{name} {}, {name}(count={}, type={data_type}, {role}={peer})", stamp.digest, stamp.note >> 8)
}

fn own_call(track: &Track, segment: &Segment) -> String {
    match track.executor.channel {
        Channel::Collective => last_collective(segment, segment.rank()),
        lane => lane_call(lane, track.executor.stamp),
    }
}

fn last_collective(segment: &Segment, rank: usize) -> String {
    let journal = segment.journal(rank);
    let call = journal.started();
    match journal.entry(call) {
        Some(entry) => format!("collective {call}, {}", Signature::from_entry(entry).1),
        None => "no collective".into(),
    }
}

/// The ranks that have not started the call, or else the one that is holding it up.
fn late_ranks(track: &Track, segment: &Segment) -> String {
    let is_collective = track.executor.channel == Channel::Collective;
    let mut late: Vec<_> = (0..segment.ranks())
        .filter(|&rank| is_collective && segment.journal(rank).started() < track.calls)
        .collect();
    if late.is_empty() {
        late.push(track.executor.awaited);
    }
    list(&late, &|rank| match segment.journal(rank).started() {
        0 => format!("rank {rank}"),
        _ => format!("rank {rank} (last seen in {})", last_collective(segment, rank)),
    })
}
