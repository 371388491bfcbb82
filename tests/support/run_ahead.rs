//! A scenario that every transport must bear: ranks that never wait, and a root that is slower.

use std::time::Duration;
use std::{env, thread};

use oxccl::{Communicator, Input};

use crate::process::resident_bytes;

/// `TEST_GATHERS` sets their number.
pub fn short_gathers_leave_the_root_s_memory_flat(comm: &Communicator) {
    let gathers: u32 = env::var("TEST_GATHERS").map_or(200_000, |number| number.parse().unwrap());
    let (mut all, mut before) = (vec![0; comm.size()], 0);
    for number in 0..gathers {
        if comm.rank() > 0 {
            comm.gather(Input([number]), 0).unwrap();
            continue;
        }
        if number == 2 {
            before = resident_bytes();
        }
        if number % (gathers / 10) == 2 {
            thread::sleep(Duration::from_millis(100));
        }
        all[0] = number;
        comm.gather(&mut all[..], 0).unwrap();
        assert!(all.iter().all(|&each| each == number));
    }
    if comm.rank() == 0 {
        let growth = resident_bytes().saturating_sub(before);
        println!("the root has grown by {} KiB", growth >> 10);
        assert!(growth < 8 << 20);
    }
}
