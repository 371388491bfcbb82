//! What a communicator asks of a provider that needs registered memory, by the counters of `strict.c`.

use oxccl::{Op, SharedBuffer};
use oxccl_tests::Job;
use oxccl_tests::strict_libfabric::counter;

const COUNT: usize = 1 << 20;

#[test]
#[ignore = "needs the strict stand-in for libfabric"]
fn a_warm_call_registers_nothing_and_a_window_is_written_in_place() {
    Job::new(2).env("OXCCL_TRANSPORT", "ofi").run(|rank| {
        let comm = rank.join();
        let mut shared = SharedBuffer::<u32>::new(COUNT).unwrap();
        let window = comm.register(&shared).unwrap();
        comm.all_reduce(&mut vec![0u32; COUNT], Op::Sum).unwrap();
        let registrations = counter(c"strict_registrations");

        // Returns how many bytes rank 0 has written to bring rank 1 its data.
        let transfer = |to: &mut [u32], value: u32| {
            let before = counter(c"strict_written_bytes");
            match rank.index {
                0 => comm.send(vec![value; COUNT], 1).unwrap(),
                _ => {
                    comm.recv(&mut *to, 0).unwrap();
                    assert!(to.iter().all(|&element| element == value));
                }
            }
            counter(c"strict_written_bytes") - before
        };
        let whole = if rank.index == 0 { 4 * COUNT } else { 0 };
        assert_eq!(transfer(&mut shared, 1), whole);
        assert_eq!(transfer(&mut vec![0; COUNT], 2), 0);
        for count in [1, 5000, COUNT] {
            let mut fresh = vec![1u32; count];
            comm.all_reduce(&mut fresh, Op::Sum).unwrap();
            assert!(fresh.iter().all(|&sum| sum == 2));
        }
        assert_eq!(counter(c"strict_registrations"), registrations);
        drop(window);
        assert_eq!(transfer(&mut shared, 3), 0);
    });
}
