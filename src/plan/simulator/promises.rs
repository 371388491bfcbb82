//! What the algorithms and the selector achieve. The factors leave room to tune the cost model.

use super::bound;
use super::cluster::{Link, MEMORY_SPEED, STEP, Scenario};
use super::machine::{Outcome, simulate};
use crate::plan::{Kind, network};

const ETHERNET: Link = Link::EACH[0];
const MIB: usize = 1 << 20;

fn forced(name: &str, scenario: &Scenario) -> Outcome {
    let forced = network::ALGORITHMS.iter().copied().find(|algorithm| algorithm.name() == name);
    let outcome = simulate(&Scenario { forced, ..scenario.clone() }, ETHERNET);
    assert_eq!(outcome.algorithm, name);
    outcome
}

fn slowdown(scenario: &Scenario, link: Link) -> f64 {
    simulate(scenario, link).time / bound::time(scenario, link)
}

#[test]
fn one_message_takes_what_the_model_says() {
    let outcome = forced("pairwise", &Scenario::new(&[1, 1], Kind::Gather, 2000));
    let Link { latency, overhead, speed, .. } = ETHERNET;
    assert_eq!(outcome.time, overhead + latency + 1000.0 / speed + overhead);
    assert_eq!((outcome.sent, outcome.connections), (1000, 1));
}

#[test]
fn messages_queue_for_a_link_at_either_end() {
    let Link { latency, overhead, speed, .. } = ETHERNET;
    let (block, first_copy) = (50_000.0, STEP + 50_000.0 / MEMORY_SPEED);
    for (kind, hosts) in [(Kind::Gather, &[1; 5][..]), (Kind::Scatter, &[1; 5]), (Kind::Gather, &[1, 4])] {
        let time = forced("pairwise", &Scenario::new(hosts, kind, 5 * block as usize)).time;
        let least = 2.0 * overhead + latency + 4.0 * block / speed;
        assert!((least..least + first_copy).contains(&time), "{kind:?} on {hosts:?}: {time} for {least}");
    }
}

#[test]
fn an_all_reduce_sends_the_least_that_a_host_can() {
    for hosts in [&[8; 8][..], &[4; 3], &[8, 3, 5, 1], &[4, 7], &[1, 2, 3], &[2, 1], &[4, 1], &[16, 1]] {
        let scenario = Scenario::new(hosts, Kind::AllReduce, 64 * MIB);
        let least = (2 * 64 * MIB * (hosts.len() - 1) / hosts.len()) as f64;
        for outcome in
            [simulate(&scenario, ETHERNET), forced("hierarchical", &scenario), forced("circulant", &scenario)]
        {
            let excess = outcome.sent as f64 / least;
            assert!((1.0..=1.05).contains(&excess), "{} on {hosts:?}: {excess}", outcome.algorithm);
        }
    }
}

#[test]
fn long_calls_take_at_most_twice_the_bound_on_ethernet() {
    for hosts in [&[8; 8][..], &[1; 24], &[2; 3]] {
        for kind in Kind::COLLECTIVES.into_iter().filter(|&kind| kind != Kind::Barrier) {
            let slowdown = slowdown(&Scenario::new(hosts, kind, 32 * MIB), ETHERNET);
            assert!((1.0..2.0).contains(&slowdown), "{kind:?} on {hosts:?}: {slowdown}");
        }
    }
}

#[test]
fn short_calls_on_4096_ranks_take_few_hops_and_connections() {
    for hosts in [&[8; 512][..], &[1; 4096]] {
        for kind in
            [Kind::Barrier, Kind::AllReduce, Kind::Reduce, Kind::Broadcast, Kind::Gather, Kind::Scatter]
        {
            let scenario = Scenario::new(hosts, kind, 8);
            let Outcome { time, connections, .. } = simulate(&scenario, ETHERNET);
            let slowdown = time / bound::time(&scenario, ETHERNET);
            assert!((1.0..5.0).contains(&slowdown), "{kind:?} on {} hosts: {slowdown}", hosts.len());
            assert!(connections <= 24, "{kind:?} on {} hosts: {connections}", hosts.len());
        }
    }
}

/// The cost model takes memory to be faster than the link, which the simulated InfiniBand is not.
#[test]
fn the_selector_s_choice_is_close_to_the_best() {
    for hosts in [&[4; 6][..], &[1; 32], &[1; 2], &[8, 3, 5, 1]] {
        for (kind, power) in
            Kind::COLLECTIVES.into_iter().flat_map(|kind| [3, 12, 16, 19, 23].map(|power| (kind, power)))
        {
            let scenario = Scenario::new(hosts, kind, 1 << power);
            for (link, factor) in Link::EACH.into_iter().zip([2.5, 6.0]) {
                let chosen = simulate(&scenario, link);
                for &algorithm in
                    network::ALGORITHMS.iter().filter(|algorithm| algorithm.cost(&scenario.task(0)).is_some())
                {
                    let other = simulate(&Scenario { forced: Some(algorithm), ..scenario.clone() }, link);
                    let loss = chosen.time / other.time;
                    assert!(
                        loss < factor,
                        "{kind:?} of 2^{power} on {hosts:?}, {}: {} takes {loss} times as long as {}",
                        link.name,
                        chosen.algorithm,
                        other.algorithm
                    );
                }
            }
        }
    }
}
