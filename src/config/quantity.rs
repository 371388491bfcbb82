//! Parsing sizes and durations.

use std::num::IntErrorKind;
use std::time::Duration;

/// Reads a number of bytes, such as `4096`, `4M`, `4 MiB` or `1.5 gb`. All units are powers of 1024.
///
/// ```
/// assert_eq!(oxccl::internal::parse_size(" 4 MiB"), Some(4 << 20));
/// ```
pub fn parse_size(text: &str) -> Option<usize> {
    let scale = |unit: &str| {
        let prefixes = ["k", "m", "g", "t"];
        let power = match unit {
            "" | "b" | "byte" | "bytes" => 0,
            _ => {
                1 + prefixes
                    .iter()
                    .position(|prefix| matches!(unit.strip_prefix(prefix), Some("" | "b" | "i" | "ib")))?
            }
        };
        Some(1 << (10 * power))
    };
    scaled(text, &scale)?.try_into().ok()
}

/// Reads a duration, such as `30` (seconds), `30s`, `500 ms`, `1.5h` or `1m30s`.
///
/// ```
/// assert_eq!(oxccl::internal::parse_duration("2 min"), Some(std::time::Duration::from_secs(120)));
/// ```
pub fn parse_duration(text: &str) -> Option<Duration> {
    parse_any_duration(text).filter(|&duration| duration != Duration::MAX)
}

/// Like [`parse_duration`], but one that is too long to count in nanoseconds is [`Duration::MAX`].
pub(crate) fn parse_any_duration(text: &str) -> Option<Duration> {
    let duration = |nanoseconds: u128| nanoseconds.try_into().map_or(Duration::MAX, Duration::from_nanos);
    const SECOND: u64 = 1_000_000_000;
    let nanoseconds = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => Some(1000),
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(1_000_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600 * SECOND),
        "d" | "day" | "days" => Some(86_400 * SECOND),
        _ => None,
    };
    if let Some(bare) = scaled(text, &|unit| unit.is_empty().then_some(SECOND)) {
        return Some(duration(bare));
    }
    let (mut total, mut rest) = (0u128, text);
    loop {
        let unit = rest.find(char::is_alphabetic)?;
        let end = rest[unit..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |length| unit + length);
        total = total.saturating_add(scaled(&rest[..end], &nanoseconds)?);
        rest = &rest[end..];
        if rest.is_empty() {
            return Some(duration(total));
        }
    }
}

/// A decimal number times its unit, rounded down and saturating. Integer arithmetic keeps large values exact.
fn scaled(text: &str, scale_of: &dyn Fn(&str) -> Option<u64>) -> Option<u128> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let text = text.strip_prefix('+').unwrap_or(&text);
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = match format!("{whole}{fraction}").parse::<u128>() {
        Err(cause) if *cause.kind() == IntErrorKind::PosOverflow && !fraction.contains('.') => u128::MAX,
        digits => digits.ok()?,
    };
    let value = digits.saturating_mul(scale_of(unit.trim())?.into());
    let divisor = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
    Some(value / u128::from(divisor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["4M", "4m", " 4 MiB ", "4MB", "4Mi", "4096k", "4194304", "4_194_304 bytes", "+4.0M\r\n"]
        {
            assert_eq!(parse_size(text), Some(4 << 20), "{text:?}");
        }
        assert_eq!(parse_size("1.5K"), Some(1536));
        assert_eq!(parse_size("0"), Some(0));
        for text in ["", "M", "-4M", "4Q", "4 M B", "1,5M", "1.2.3", "1e6", "4M4", "99999999999T", "."] {
            assert_eq!(parse_size(text), None, "{text:?}");
        }
    }

    #[test]
    fn durations() {
        for text in ["90", "90s", " 90 S ", "1.5 min", "1m30s", "1 minute 30 seconds", "90000ms", "0.025h"] {
            assert_eq!(parse_duration(text), Some(Duration::from_secs(90)), "{text:?}");
        }
        assert_eq!(parse_duration("50µs"), Some(Duration::from_micros(50)));
        assert_eq!(parse_duration(".5"), Some(Duration::from_millis(500)));
        for text in ["", "s", "-1", "soon", "1m30", "1,5s", "3 parsecs", "1e3", "999999999999d"] {
            assert_eq!(parse_duration(text), None, "{text:?}");
        }
    }
}
