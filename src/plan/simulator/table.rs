//! Prints the simulated cost of each collective on up to 4,096 ranks, in several minutes:
//!
//! ```text
//! cargo test --release -p oxccl --lib simulator::table -- --ignored --nocapture
//! ```
//!
//! Each time is followed by its ratio to the lower bound. The algorithm, and the most bytes that a host sends and the
//! most connections and memory that a rank has, are those on Ethernet. The model leaves out noise, making connections,
//! the kernel's copies and the time to plan.

use super::bound;
use super::cluster::{Link, Scenario};
use super::machine::simulate;
use crate::plan::Kind;

/// Hosts, and ranks on each.
const LAYOUTS: [(usize, usize); 4] = [(8, 8), (64, 8), (512, 8), (4096, 1)];
/// The first stands for 8 bytes in each block.
const SIZES: [usize; 3] = [0, 1 << 20, 16 << 20];

const BYTES: (f64, [&str; 3]) = (1024.0, ["B", "KiB", "MiB"]);
const NANOSECONDS: (f64, [&str; 3]) = (1000.0, ["ns", "µs", "ms"]);

/// With two or three digits, in the largest unit that allows it.
fn scaled(value: f64, (factor, units): (f64, [&str; 3])) -> String {
    let power = (value.max(1.0).log(factor) as usize).min(units.len() - 1);
    let value = value / factor.powi(power as i32);
    format!("{value:.*} {}", usize::from(value < 10.0 && value.fract() > 0.0), units[power])
}

fn row(hosts: &[usize], kind: Kind, bytes: usize) -> String {
    let scenarios = Link::EACH.map(|link| Scenario::new(hosts, link, kind, bytes));
    let outcomes = scenarios.each_ref().map(|scenario| (simulate(scenario), bound::time(scenario)));
    let times = outcomes.each_ref().map(|(outcome, bound)| {
        format!("{} ({:.1})", scaled(outcome.time, NANOSECONDS), outcome.time / bound)
    });
    let (scenario, (outcome, _)) = (&scenarios[0], &outcomes[0]);
    let [bytes, sent, memory] =
        [scenario.bytes(), outcome.sent, outcome.memory].map(|bytes| scaled(bytes as f64, BYTES));
    let (kind, times) = (scenario.kind.name(), times.join(" | "));
    format!(
        "| {kind} | {bytes} | {} | {times} | {sent} | {} | {memory} |",
        outcome.algorithm, outcome.connections
    )
}

/// `ROWS=512x8` or `ROWS=512x8/all_reduce` prints only those.
#[test]
#[ignore = "it takes minutes, and only prints"]
fn print() {
    let wanted = std::env::var("ROWS").unwrap_or_default();
    let (layout, collective) = wanted.split_once('/').unwrap_or((&wanted, ""));
    for (hosts, ranks) in LAYOUTS {
        if !layout.is_empty() && layout != format!("{hosts}x{ranks}") {
            continue;
        }
        let links = Link::EACH.map(|link| link.name).join(" | ");
        println!("\n### {hosts}x{ranks}: {} ranks on {hosts} hosts\n", hosts * ranks);
        println!("| Collective | Size | Algorithm | {links} | A host sends | Connections | Memory |");
        println!("|---|--:|---|--:|--:|--:|--:|--:|");
        for kind in Kind::COLLECTIVES.into_iter().filter(|kind| ["", kind.name()].contains(&collective)) {
            for &bytes in if kind == Kind::Barrier { &SIZES[..1] } else { &SIZES } {
                println!("{}", row(&vec![ranks; hosts], kind, bytes));
            }
        }
    }
}
