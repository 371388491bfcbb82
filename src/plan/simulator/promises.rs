//! What the algorithms and the planner achieve. The factors leave room to tune the cost model.

use super::bound;
use super::cluster::{Link, MEMORY_SPEED, STEP, Scenario};
use super::machine::{Outcome, run, simulate};
use crate::plan::{Composition, Kind, Plan};

const ETHERNET: Link = Link::EACH[0];
const MIB: usize = 1 << 20;

fn forced(name: &'static str, scenario: &Scenario) -> Outcome {
    let outcome = simulate(&Scenario { forced: Some(name), ..scenario.clone() });
    assert_eq!(outcome.algorithm, name);
    outcome
}

fn slowdown(scenario: &Scenario) -> f64 {
    simulate(scenario).time / bound::time(scenario)
}

#[test]
fn one_message_takes_what_the_model_says() {
    let outcome = forced("pairwise", &Scenario::new(&[1, 1], ETHERNET, Kind::Gather, 2000));
    let Link { latency, overhead, speed, .. } = ETHERNET;
    assert_eq!(outcome.time, overhead + latency + 1000.0 / speed + overhead);
    assert_eq!((outcome.sent, outcome.connections), (1000, 1));
}

#[test]
fn messages_queue_for_a_link_at_either_end() {
    let Link { latency, overhead, speed, .. } = ETHERNET;
    let (block, first_copy) = (50_000.0, STEP + 50_000.0 / MEMORY_SPEED);
    for (kind, hosts) in [(Kind::Gather, &[1; 5][..]), (Kind::Scatter, &[1; 5]), (Kind::Gather, &[1, 4])] {
        let time = forced("pairwise", &Scenario::new(hosts, ETHERNET, kind, 5 * block as usize)).time;
        let least = 2.0 * overhead + latency + 4.0 * block / speed;
        assert!((least..least + first_copy).contains(&time), "{kind:?} on {hosts:?}: {time} for {least}");
    }
}

#[test]
fn an_all_reduce_sends_the_least_that_a_host_can() {
    for hosts in [&[8; 8][..], &[4; 3], &[8, 3, 5, 1], &[4, 7], &[1, 2, 3], &[2, 1], &[4, 1], &[16, 1]] {
        let scenario = Scenario::new(hosts, ETHERNET, Kind::AllReduce, 64 * MIB);
        let least = (2 * 64 * MIB * (hosts.len() - 1) / hosts.len()) as f64;
        for outcome in
            [simulate(&scenario), forced("hierarchical", &scenario), forced("circulant", &scenario)]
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
            let slowdown = slowdown(&Scenario::new(hosts, ETHERNET, kind, 32 * MIB));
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
            let scenario = Scenario::new(hosts, ETHERNET, kind, 8);
            let Outcome { time, connections, .. } = simulate(&scenario);
            let slowdown = time / bound::time(&scenario);
            assert!((1.0..5.0).contains(&slowdown), "{kind:?} on {} hosts: {slowdown}", hosts.len());
            assert!(connections <= 24, "{kind:?} on {} hosts: {connections}", hosts.len());
        }
    }
}

#[test]
fn the_planner_s_choice_is_close_to_the_best() {
    for hosts in [&[4; 6][..], &[4; 4], &[1; 32], &[1; 2], &[8, 3, 5, 1]] {
        for (kind, power) in
            Kind::COLLECTIVES.into_iter().flat_map(|kind| [3, 12, 16, 19, 22].map(|power| (kind, power)))
        {
            for link in Link::EACH {
                let scenario = Scenario::new(hosts, link, kind, 1 << power);
                let chosen = simulate(&scenario);
                Composition::for_each(&scenario.task(0), &scenario.topology, None, &mut |_, other| {
                    let loss = chosen.time / run(&scenario, Plan::Composed(other)).time;
                    let (link, name) = (link.name, chosen.algorithm);
                    assert!(
                        loss < 2.5,
                        "{kind:?} of 2^{power} on {hosts:?}, {link}: {name} takes {loss} times {other:?}"
                    );
                });
            }
        }
    }
}
