//! Formatting values for errors and logs.

use std::time::Duration;

/// The first few of `ranks`, and how many more there are.
pub(crate) fn list(ranks: &[usize], describe: &dyn Fn(usize) -> String) -> String {
    const SHOWN: usize = 8;
    let shown = ranks.iter().take(SHOWN).map(|&rank| describe(rank)).collect::<Vec<_>>().join(", ");
    if ranks.len() > SHOWN { format!("{shown} and {} more", ranks.len() - SHOWN) } else { shown }
}

/// In the largest unit that keeps it whole.
pub(crate) fn pretty_duration(duration: Duration) -> String {
    if duration == Duration::MAX {
        return "off".into();
    }
    let units = [("h", 3_600_000_000), ("min", 60_000_000), ("s", 1_000_000), ("ms", 1000)];
    in_largest_unit(duration.as_micros().try_into().unwrap_or(u64::MAX), &units, "us")
}

/// In the largest unit that keeps it whole.
pub(crate) fn pretty_size(bytes: usize) -> String {
    in_largest_unit(bytes as u64, &[("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)], "B")
}

fn in_largest_unit(value: u64, units: &[(&str, u64)], smallest: &str) -> String {
    let fits = |&&(_, scale): &&(&str, u64)| value > 0 && value.is_multiple_of(scale);
    let (unit, scale) = units.iter().find(fits).copied().unwrap_or((smallest, 1));
    format!("{} {unit}", value / scale)
}

/// A user's text, short and on one line.
pub(crate) fn quoted(text: &str) -> String {
    let end = text.floor_char_boundary(64);
    format!("{:?}{}", &text[..end], if end < text.len() { "..." } else { "" })
}

/// Text from another host, with control characters replaced so that it stays on one line.
pub(crate) fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}
