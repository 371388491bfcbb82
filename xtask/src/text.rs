//! Numbers as reports show them.

/// Such as 1,200,000.
pub fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// The difference, with its sign.
pub fn change(before: u64, after: u64) -> String {
    format!("{}{}", if after < before { '-' } else { '+' }, grouped(before.abs_diff(after)))
}

#[test]
fn thousands_are_grouped() {
    assert_eq!([0, 999, 1000, 1_020_003].map(grouped), ["0", "999", "1,000", "1,020,003"]);
    assert_eq!([change(5000, 1), change(1, 5000)], ["-4,999", "+4,999"]);
}
