//! A trace is refused with a reason, or gives calls that are in order and no more than its records.

#![no_main]

use oxccl::trace::Recording;

const SAMPLE: &[u8] = include_bytes!("../../tests/data/format-1.oxtrace");

fn check(file: &[u8]) {
    let Ok(recording) = Recording::parse(file) else { return };
    assert!(recording.rank < recording.size && !recording.host.contains(char::is_control));
    assert!(recording.calls.iter().map(|call| 1 + call.steps.len()).sum::<usize>() <= file.len() / 32);
    for call in &recording.calls {
        let steps = call.steps.iter().flat_map(|step| [step.start, step.end]);
        assert!([0, call.start].into_iter().chain(steps).chain([call.end, 1 << 62]).is_sorted());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // As damage to a real file, the bytes get past the header's checks.
    let mut damaged = SAMPLE[..1024].to_vec();
    for &[low, high, byte] in bytes.as_chunks().0 {
        damaged[usize::from(u16::from_le_bytes([low, high])) % 1024] = byte;
    }
    check(&damaged);
});
