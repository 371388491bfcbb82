//! The JSON of `oxccl bench`, which other programs read.

use serde_json::Value;

use crate::support::*;

/// What the first release wrote for `COMMAND`.
const FORMAT_1: &str = include_str!("../../../tests/data/format-1.bench.json");
const COMMAND: &str = "bench reduce -n 2 -s 1M --late 10us --iters 5 --json -";

/// These are null unless each rank has a CPU.
const LIMITS: [&str; 4] = ["round_trip_us", "limit_us", "share_of_limit", "copies"];

fn assert_has_fields(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (name, then) in then {
                let now = now.get(name).unwrap_or_else(|| panic!("{path}/{name} is gone"));
                if !(now.is_null() && LIMITS.contains(&name.as_str())) {
                    assert_has_fields(now, then, &format!("{path}/{name}"));
                }
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "{path}");
            now.iter().zip(then).for_each(|(now, then)| assert_has_fields(now, then, path));
        }
        // These may depend on the machine or the release. Whole numbers do not.
        (Value::Bool(_), Value::Bool(_)) | (Value::String(_), Value::String(_)) => {}
        _ => assert!(now == then || now.is_f64() && then.is_f64(), "{path} is {now}, and was {then}"),
    }
}

#[test]
fn every_field_of_format_1_is_still_written() {
    let now = serde_json::from_str(&oxccl(COMMAND).succeeds()).unwrap();
    assert_has_fields(&now, &serde_json::from_str(FORMAT_1).unwrap(), "");
}
