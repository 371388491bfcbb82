//! What a large all-reduce sends, by the hosts' interface counters.

use oxccl::Op;
use oxccl_tests::Running;

use crate::{UNEVEN, job};

const BYTES: usize = 64 << 20;

fn sent(job: &Running) -> Vec<u64> {
    (0..job.hosts().count()).map(|host| job.hosts().traffic(host).sent).collect()
}

/// No all-reduce can send less than 2B(H-1)/H from the average host.
fn is_within_5_percent_of_the_least(layout: &[usize]) {
    job(layout).supervise(
        |rank| {
            let (comm, mut data) = (rank.join_across(), vec![1.0 + rank.index as f32; BYTES / 4]);
            rank.pause("before");
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            rank.pause("after");
            let expected = (rank.size * (rank.size + 1) / 2) as f32;
            assert!(data.iter().all(|&sum| sum == expected));
        },
        |job| {
            let [before, after] = ["before", "after"].map(|place| job.at(place, || sent(job)));
            let hosts = before.len() as f64;
            let least = 2.0 * BYTES as f64 * (hosts - 1.0) / hosts;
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
