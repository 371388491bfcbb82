//! A time that no algorithm can beat on the simulated cluster.

use super::cluster::{Link, MEMORY_SPEED, Scenario};
use crate::plan::Kind;

/// The longest of three times, each of which the call needs.
pub fn time(scenario: &Scenario) -> f64 {
    let link = scenario.link;
    let reducing = if scenario.kind.reduces() { scenario.bytes() as f64 / MEMORY_SPEED } else { 0.0 };
    reach(scenario, link).max(volume(scenario) / link.speed).max(reducing)
}

/// The bytes that some host must send, or receive. The hosts are equal.
pub fn volume(scenario: &Scenario) -> f64 {
    let (bytes, hosts) = (scenario.bytes() as f64, &scenario.topology.hosts);
    let remote = bytes * (hosts.count() - 1) as f64 / hosts.count() as f64;
    match scenario.kind {
        Kind::AllReduce => 2.0 * remote,
        Kind::AllToAll => hosts.largest as f64 * remote,
        Kind::Broadcast | Kind::Reduce => bytes,
        _ => remote,
    }
}

/// How long a word takes from one host to all, or back, if every rank of a host that has it sends it on
/// without a pause. This is the best broadcast of the LogP model.
fn reach(scenario: &Scenario, link: Link) -> f64 {
    let hosts = &scenario.topology.hosts;
    let hop = (link.latency / link.overhead) as usize + 2;
    // The hosts that have it after each multiple of the overhead.
    let mut reached = vec![1; hop];
    while reached[reached.len() - 1] < hosts.count() {
        reached.push(reached[reached.len() - 1] + hosts.largest * reached[reached.len() - hop]);
    }
    (reached.len() - 1) as f64 * link.overhead
}
