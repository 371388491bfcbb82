//! The table of the links' latency and bandwidth, and its outliers.

use super::probe::Link;

/// An outlier is this many times worse than the typical link.
const FACTOR: f64 = 4.0;

/// An outlier's latency is also worse by at least this many seconds, which is more than core placement or a
/// wake-up adds.
const MIN_EXCESS: f64 = 100e-6;

/// A wider table is left out. The findings still cover it.
const MAX_COLUMNS: usize = 24;
const MAX_FINDINGS: usize = 16;

struct Measure {
    name: &'static str,
    unit: &'static str,
    /// Lower is better.
    cost: fn(&Link) -> f64,
    min_excess: f64,
    shown: fn(f64) -> f64,
}

const MEASURES: [Measure; 2] = [
    Measure {
        name: "latency",
        unit: "us",
        cost: |link| link.latency,
        min_excess: MIN_EXCESS,
        shown: |cost| cost * 1e6,
    },
    Measure {
        name: "bandwidth",
        unit: "MB/s",
        cost: |link| 1.0 / link.bandwidth,
        min_excess: 0.0,
        shown: |cost| 1e-6 / cost,
    },
];

pub struct Matrix<'a> {
    members: &'a [usize],
    links: Vec<Link>,
}

impl<'a> Matrix<'a> {
    pub fn new(members: &'a [usize], links: Vec<Link>) -> Self {
        Self { members, links }
    }

    /// Each sender and receiver, with the link's cost.
    fn costs(&self, measure: &Measure) -> impl Iterator<Item = ([usize; 2], f64)> {
        let pairs = self.members.iter().flat_map(|&from| self.members.iter().map(move |&to| [from, to]));
        pairs.zip(self.links.iter().map(measure.cost)).filter(|([from, to], _)| from != to)
    }

    /// The typical cost, and that above which a link is an outlier. One bad host of three spoils two
    /// thirds of the links, so the typical one is not the median, but the one at the first quarter.
    fn typical_and_limit(&self, measure: &Measure) -> (f64, f64) {
        let mut costs: Vec<_> = self.costs(measure).map(|(_, cost)| cost).collect();
        costs.sort_by(f64::total_cmp);
        let typical = costs.get(costs.len() / 4).copied().unwrap_or(0.0);
        (typical, (typical * FACTOR).max(typical + measure.min_excess))
    }

    pub fn describe(&self) -> String {
        let mut text = String::new();
        for measure in MEASURES.iter().filter(|_| self.members.len() > 1) {
            let (Measure { name, unit, shown, .. }, (typical, limit)) =
                (measure, self.typical_and_limit(measure));
            text += &format!("The {name} in {unit}, typically {:.1}", shown(typical));
            if self.members.len() <= MAX_COLUMNS {
                text += "; from the rank of a row to that of a column, * marks an outlier\n       ";
                text.extend(self.members.iter().map(|rank| format!("{rank:9} ")));
                let mut costs = self.costs(measure).map(|(_, cost)| cost);
                for from in self.members {
                    text += &format!("\n  {from:5}");
                    for to in self.members {
                        text += &match (from != to).then(|| costs.next()).flatten() {
                            Some(cost) => {
                                format!("{:9.1}{}", shown(cost), if cost > limit { '*' } else { ' ' })
                            }
                            None => format!("{:>9} ", "-"),
                        };
                    }
                }
            }
            text += "\n\n";
        }
        text
    }

    pub fn findings(&self, name: &dyn Fn(usize) -> String) -> Vec<String> {
        let mut findings = Vec::new();
        for measure in &MEASURES {
            let (Measure { name: what, unit, shown, .. }, (typical, limit)) =
                (measure, self.typical_and_limit(measure));
            let mut outliers: Vec<_> = self.costs(measure).filter(|&(_, cost)| cost > limit).collect();
            outliers.sort_by(|a, b| b.1.total_cmp(&a.1));
            let beside = |cost| format!("{:.1} {unit}, where {:.1} is typical", shown(cost), shown(typical));
            for (side, way) in ["from", "to"].into_iter().enumerate().filter(|_| self.members.len() > 2) {
                for &rank in self.members {
                    let own: Vec<_> = outliers.iter().filter(|(pair, _)| pair[side] == rank).collect();
                    if own.len() + 1 == self.members.len() {
                        findings.push(format!(
                            "the {what} of every link {way} {} is at best {}",
                            name(rank),
                            beside(own[own.len() - 1].1)
                        ));
                        outliers.retain(|(pair, _)| pair[side] != rank);
                    }
                }
            }
            for &([from, to], cost) in outliers.iter().take(MAX_FINDINGS) {
                findings.push(format!("the {what} from {} to {} is {}", name(from), name(to), beside(cost)));
            }
            if outliers.len() > MAX_FINDINGS {
                findings
                    .push(format!("the {what} of {} more links stands out", outliers.len() - MAX_FINDINGS));
            }
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMBERS: [usize; 4] = [0, 2, 4, 6];

    fn matrix(spoil: impl Fn(usize, usize, &mut Link)) -> Matrix<'static> {
        let link = |index: usize| {
            let mut link = Link { latency: (10 + 2 * index) as f64 * 1e-6, bandwidth: 1e9 };
            spoil(MEMBERS[index / 4], MEMBERS[index % 4], &mut link);
            link
        };
        Matrix::new(&MEMBERS, (0..16).map(link).collect())
    }

    fn findings(matrix: &Matrix<'_>) -> Vec<String> {
        matrix.findings(&|rank| rank.to_string())
    }

    #[test]
    fn ordinary_spread_is_no_finding() {
        let matrix = matrix(|_, _, _| ());
        assert!(findings(&matrix).is_empty());
        assert_eq!(matrix.describe().matches('*').count(), 2, "only the two legends");
    }

    #[test]
    fn one_slow_link_is_marked_in_its_place() {
        let matrix = matrix(|from, to, link| link.latency = if (from, to) == (4, 2) { 5e-3 } else { 20e-6 });
        assert_eq!(findings(&matrix), ["the latency from 4 to 2 is 5000.0 us, where 20.0 is typical"]);
        assert!(matrix.describe().contains("\n      4     20.0    5000.0*        -      20.0 \n"));
    }

    #[test]
    fn a_host_whose_links_are_all_slow_is_named_once_for_each_direction() {
        let matrix = matrix(|from, to, link| link.bandwidth = if from == 6 || to == 6 { 1e7 } else { 1e9 });
        let finding = |way| {
            format!("the bandwidth of every link {way} 6 is at best 10.0 MB/s, where 1000.0 is typical")
        };
        assert_eq!(findings(&matrix), ["from", "to"].map(finding));
    }
}
