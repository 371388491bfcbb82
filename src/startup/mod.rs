//! How ranks that can [`Exchange`] a few bytes come to share a segment.

mod cores;
mod deadline;
mod rendezvous;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::transport::Key;
use oxccl_backend::{Error, ErrorKind, Result, error};
use oxccl_shm::{Attendance, Keeper, Layout, Segment, Ticket};

use crate::Settings;
use crate::log::{Level, log};
use crate::settings::{ALGO, CHUNK};
use crate::words::pretty_size;
use cores::Cores;

pub(crate) use deadline::{Deadline, LongWait};
pub(crate) use rendezvous::Rendezvous;

/// Whatever lets the ranks of a new communicator talk before they have one.
pub(crate) trait Exchange {
    /// Every rank's bytes, in rank order. All give the same number.
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>>;

    /// The same on all ranks, fresh for each start-up, and never sent over a network.
    #[allow(dead_code, reason = "for the transports")]
    fn key(&self) -> Key;

    /// The address on which this rank should listen for its peers.
    #[allow(dead_code, reason = "for the transports")]
    fn own_ip(&self) -> IpAddr;
}

/// One rank's place in a new communicator.
pub(crate) struct Group {
    pub segment: Arc<Segment>,
    pub attendance: Attendance,
    pub keeper: Arc<Keeper>,
    pub crowded: bool,
}

/// A short text in a fixed space.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    fn new(text: &str) -> Self {
        let mut bytes = [0; N];
        let length = text.floor_char_boundary(N);
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Self(bytes)
    }

    fn read(&self) -> String {
        String::from_utf8_lossy(self.0.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }
}

/// The settings that decide what a rank sends.
const SHARED_SETTINGS: [&str; 2] = [ALGO, CHUNK];

/// What each rank says first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// From rank 0, for the segment. Zero if it could not make one, which its verdict explains.
    ticket: Ticket,
    cores: Cores,
    settings: [Text<16>; SHARED_SETTINGS.len()],
}

/// What each rank says last, so that all succeed or all fail.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Verdict {
    failed: u8,
    kind: u8,
    message: Text<254>,
}

/// Makes this process `rank` of a new communicator.
pub(crate) fn form(
    exchange: &mut dyn Exchange,
    rank: usize,
    size: usize,
    settings: &Settings,
    deadline: Deadline,
) -> Result<Group> {
    let layout = Layout::new(size, settings.chunk);
    // A rank that fails on the way still takes part in both exchanges, to say why.
    let keeper = Keeper::get();
    let offer =
        (rank == 0).then(|| keeper.as_ref().map_err(Error::clone)?.offer(Arc::new(layout.create_file()?)));
    let ticket = offer.iter().flatten().next().map(|offer| offer.ticket()).unwrap_or_default();
    let shared =
        [settings.algorithm.map_or("auto", |algorithm| algorithm.name()), &pretty_size(settings.chunk)];
    let cards = all_gather(exchange, Card { ticket, cores: Cores::own(), settings: shared.map(Text::new) })?;
    compare_settings(&cards).or_else(|clash| all_gather(exchange, Verdict::zeroed()).and(Err(clash)))?;

    let attach = || {
        if let Some(Err(error)) = &offer {
            return Err(error.clone());
        }
        let file = oxccl_shm::fetch(cards[0].ticket, 0, &mut || deadline.check(0))?;
        let crowded = size > cores::usable(cards.iter().map(|card| &card.cores));
        take_seat(keeper.as_ref().map_err(Error::clone)?, file, layout, rank, crowded)
    };
    let group = attach();
    let verdict = group.as_ref().err().map_or(Verdict::zeroed(), |error| Verdict {
        failed: 1,
        kind: error.kind() as u8,
        message: Text::new(error.message()),
    });
    match all_gather(exchange, verdict)?.iter().enumerate().find(|(_, verdict)| verdict.failed != 0) {
        Some((rank, Verdict { kind, message, .. })) => Err(Error::new(
            ErrorKind::from_code(*kind),
            format!("rank {rank} could not join: {}", message.read()),
        )),
        None => group,
    }
}

/// Takes part in the exchanges of [`form`] without joining.
pub(crate) fn stand_by(exchange: &mut dyn Exchange) -> Result<()> {
    all_gather(exchange, Card::zeroed())?;
    all_gather(exchange, Verdict::zeroed()).map(drop)
}

/// All the ranks of a communicator that lives in this process, which need no exchange.
pub(crate) fn form_local(size: usize, settings: &Settings) -> Result<Vec<Group>> {
    let layout = Layout::new(size, settings.chunk);
    let (keeper, file) = (Keeper::get()?, layout.create_file()?);
    let crowded = size > cores::usable([&Cores::own()].into_iter());
    (0..size).map(|rank| take_seat(&keeper, &file, layout, rank, crowded)).collect()
}

fn take_seat(
    keeper: &Arc<Keeper>,
    file: impl AsFd,
    layout: Layout,
    rank: usize,
    crowded: bool,
) -> Result<Group> {
    let segment = Arc::new(Segment::open(file, layout, rank)?);
    let attendance = keeper.attend(&segment)?;
    if !keeper.reports_death() {
        log!(
            Level::Warn,
            "this system has no robust mutexes: if rank {rank} dies, only OXCCL_TIMEOUT ends the wait"
        );
    }
    Ok(Group { segment, attendance, keeper: Arc::clone(keeper), crowded })
}

fn compare_settings(cards: &[Card]) -> Result<()> {
    for (index, name) in SHARED_SETTINGS.into_iter().enumerate() {
        if let Some(rank) = cards.iter().position(|card| card.settings[index] != cards[0].settings[index]) {
            let [first, other] = [0, rank].map(|rank| cards[rank].settings[index].read());
            return Err(error!(Mismatch, "{name} is {first} on rank 0, but {other} on rank {rank}"));
        }
    }
    Ok(())
}

fn all_gather<T: Pod>(exchange: &mut dyn Exchange, own: T) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&exchange.all_gather(bytemuck::bytes_of(&own))?))
}
