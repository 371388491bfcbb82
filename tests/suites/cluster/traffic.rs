//! What a large all-reduce sends, by the hosts' interface counters.

use oxccl::{Compression, Op};
use oxccl_tests::Running;

use crate::{UNEVEN, job};

const BYTES: usize = 64 << 20;

fn sent(job: &Running) -> Vec<u64> {
    (0..job.hosts().count()).map(|host| job.hosts().traffic(host).sent).collect()
}

/// No all-reduce can send less than 2B(H-1)/H from the average host.
fn is_within_5_percent_of_the_least(layout: &[usize]) {
    sends_the_least(layout, Op::Sum, 4.0);
}

/// An element takes `width` bytes on the wire.
fn sends_the_least(layout: &[usize], op: Op, width: f64) {
    job(layout).supervise(
        |rank| {
            let (comm, mut data) = (rank.join_across(), vec![1.0 + rank.index as f32; BYTES / 4]);
            rank.pause("before");
            comm.all_reduce(&mut data, op).unwrap();
            rank.pause("after");
            let expected = (rank.size * (rank.size + 1) / 2) as f32;
            assert!(data.iter().all(|&sum| sum == expected));
        },
        |job| {
            let [before, after] = ["before", "after"].map(|place| job.at(place, || sent(job)));
            let hosts = before.len() as f64;
            let least = 2.0 * (BYTES / 4) as f64 * width * (hosts - 1.0) / hosts;
            let ratios: Vec<_> =
                after.iter().zip(before).map(|(after, before)| (after - before) as f64 / least).collect();
            println!("with ranks on hosts {layout:?}, they send {ratios:.4?} times the least");
            assert!(ratios.iter().all(|&ratio| ratio <= 1.05) && ratios.iter().sum::<f64>() >= hosts);
        },
    );
}

#[test]
#[ignore = "needs root"]
fn even_hosts() {
    is_within_5_percent_of_the_least(&[0, 0, 1, 1]);
    is_within_5_percent_of_the_least(&[0, 1, 2, 3, 0, 1, 2, 3]);
    is_within_5_percent_of_the_least(&[0, 1, 2]);
}

#[test]
#[ignore = "needs root"]
fn uneven_hosts() {
    is_within_5_percent_of_the_least(&UNEVEN);
    is_within_5_percent_of_the_least(&[1, 1, 0, 1, 1]);
}

#[test]
#[ignore = "needs root"]
fn compressed() {
    sends_the_least(&[0, 1, 2], Op::CompressedSum(Compression::Bf16), 2.0);
    sends_the_least(&UNEVEN, Op::CompressedSum(Compression::Int8), 1.0 + 4.0 / 64.0);
}
