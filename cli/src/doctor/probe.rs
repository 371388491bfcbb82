//! Timing the link between each pair of ranks in a list.

use std::time::{Duration, Instant};

use oxccl::{Communicator, Result};

const MAX_PINGS: usize = 200;
const MIN_BLOCK: usize = 64 << 10;
const MAX_BLOCK: usize = 16 << 20;

/// Each figure takes about this long, however slow the link is.
const BUDGET: Duration = Duration::from_millis(30);

/// One direction of a link. Both are the best that was seen, which a busy host disturbs least.
#[derive(Clone, Copy, Default)]
pub struct Link {
    /// Half a round trip, in seconds.
    pub latency: f64,
    /// In bytes a second.
    pub bandwidth: f64,
}

/// A collective. Rank 0 gets the links between `members`, by sender and then by receiver.
pub fn measure(comm: &Communicator, members: &[usize]) -> Result<Vec<Link>> {
    let index = members.iter().position(|&member| member == comm.rank());
    let mut row = vec![[0.0; 2]; if index.is_some() { members.len() } else { 0 }];
    let mut block = vec![0u8; if index.is_some() { MAX_BLOCK } else { 0 }];
    // Each member is in one pair at a time, and every pair meets once.
    for round in 0..members.len() {
        if let Some(own) = index {
            let other = (round + members.len() - own) % members.len();
            for is_sender in [own < other, own > other].into_iter().filter(|_| own != other) {
                if is_sender {
                    let Link { latency, bandwidth } = probe(comm, members[other], &block)?;
                    row[other] = [latency, bandwidth];
                } else {
                    echo(comm, members[other], &mut block)?;
                }
            }
        }
        comm.barrier()?;
    }
    let counts: Vec<_> =
        (0..comm.size()).map(|rank| if members.contains(&rank) { 2 * members.len() } else { 0 }).collect();
    let mut all = vec![0.0; if comm.rank() == 0 { counts.iter().sum() } else { 0 }];
    comm.gather_v((row.as_flattened(), &mut all), 0, &counts)?;
    Ok(all.chunks(2).map(|pair| Link { latency: pair[0], bandwidth: pair[1] }).collect())
}

/// Sent in place of a length to end the probe.
const END: u64 = u64::MAX;

fn probe(comm: &Communicator, peer: usize, block: &[u8]) -> Result<Link> {
    let round_trip = |bytes: usize| -> Result<Duration> {
        let start = Instant::now();
        comm.send([bytes as u64], peer)?;
        if bytes > 0 {
            comm.send(&block[..bytes], peer)?;
        }
        comm.recv(&mut [0u8], peer).map(|()| start.elapsed())
    };
    // The first round trip also connects, and waits for the peer.
    let (mut fastest, start) = (round_trip(0)?, Instant::now());
    for _ in (0..MAX_PINGS).take_while(|&pings| pings < 10 || start.elapsed() < BUDGET) {
        fastest = fastest.min(round_trip(0)?);
    }
    // Longer blocks hide the latency, and outlast any burst that a link allows.
    let mut bytes = MIN_BLOCK;
    let mut time = round_trip(bytes)?;
    while time < BUDGET && bytes < MAX_BLOCK {
        bytes *= 4;
        time = round_trip(bytes)?;
    }
    time = time.min(round_trip(bytes)?).min(round_trip(bytes)?);
    comm.send([END], peer)?;
    Ok(Link { latency: fastest.as_secs_f64() / 2.0, bandwidth: bytes as f64 / time.as_secs_f64() })
}

fn echo(comm: &Communicator, peer: usize, block: &mut [u8]) -> Result<()> {
    loop {
        let mut bytes = [0];
        comm.recv(&mut bytes, peer)?;
        match bytes {
            [END] => return Ok(()),
            [0] => {}
            [bytes] => comm.recv(&mut block[..bytes as usize], peer)?,
        }
        comm.send([0u8], peer)?;
    }
}
