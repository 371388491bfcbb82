//! The timeline, as JSON in the Trace Event Format: a process for each rank, and a thread for each operation queue.

use std::collections::BTreeMap;
use std::io::{self, Write};

use oxccl::trace::{Call, Lane, Outcome, Recording};
use serde_json::json;

pub fn write(mut output: impl Write, recordings: &[Recording]) -> io::Result<()> {
    let calls = || recordings.iter().flat_map(|recording| &recording.calls);
    let first = calls().map(|call| call.start).min().unwrap_or(0);
    let last = calls().map(|call| call.end).max().unwrap_or(0);
    // Microseconds, from whole numbers: a float could round a step to the outside of its call.
    let span = |start: i64, end: i64| {
        let [ts, dur] = [start - first, end - start].map(|time| time.max(0));
        format!(r#""ph":"X","ts":{}.{:03},"dur":{}.{:03}"#, ts / 1000, ts % 1000, dur / 1000, dur % 1000)
    };

    output.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut threads = 0;
    for (pid, recording) in (1..).zip(recordings) {
        let Recording { rank, communicator, host, process, .. } = recording;
        let name = format!("rank {rank} of {communicator:016x} ({host}, process {process})");
        let comma = if pid == 1 { "" } else { "," };
        write!(
            output,
            "{comma}\n{}",
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        )?;
        for (lane, calls) in rows(recording) {
            threads += 1;
            // Viewers treat a thread whose id equals a process's as that process's main thread, so the ids
            // must differ.
            let tid = recordings.len() + threads;
            let name = match lane {
                Lane::Collectives => "collectives".into(),
                Lane::SendsTo(peer) => format!("sends to {peer}"),
                Lane::ReceivesFrom(peer) => format!("receives from {peer}"),
                Lane::Tagged => "tagged sends and receives".into(),
                _ => format!("{lane:?}"),
            };
            write!(
                output,
                ",\n{}",
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
            )?;
            let mut slice = |name: &str, span: String, args: serde_json::Value| {
                write!(
                    output,
                    ",\n{{\"name\":{},{span},\"pid\":{pid},\"tid\":{tid},\"args\":{args}}}",
                    json!(name)
                )
            };
            for call in calls {
                let (outcome, end) = match call.outcome {
                    Outcome::Succeeded => ("succeeded", call.end),
                    Outcome::Failed => ("failed", call.end),
                    _ => ("unfinished", last),
                };
                let args = json!({"number": call.number, "call": call.description, "outcome": outcome});
                slice(call.description.split('(').next().unwrap_or_default(), span(call.start, end), args)?;
                for step in &call.steps {
                    let args = match step.peer {
                        Some(peer) => json!({"bytes": step.bytes, "peer": peer}),
                        None if step.bytes > 0 => json!({"bytes": step.bytes}),
                        None => json!({}),
                    };
                    slice(step.name, span(step.start, step.end), args)?;
                }
            }
        }
    }
    output.write_all(b"\n]}\n")?;
    output.flush()
}

/// The calls of each lane. Tagged calls that overlap get rows of their own, since a viewer can only nest slices.
fn rows(recording: &Recording) -> impl Iterator<Item = (Lane, Vec<&Call>)> {
    let mut lanes = BTreeMap::<Lane, Vec<Vec<&Call>>>::new();
    for call in &recording.calls {
        let rows = lanes.entry(call.lane).or_default();
        let has_ended = |last: &&Call| last.outcome != Outcome::Unfinished && last.end <= call.start;
        match rows.iter_mut().find(|row| call.lane != Lane::Tagged || row.last().is_some_and(has_ended)) {
            Some(row) => row.push(call),
            None => rows.push(vec![call]),
        }
    }
    lanes.into_iter().flat_map(|(lane, rows)| rows.into_iter().map(move |row| (lane, row)))
}
