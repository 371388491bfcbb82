//! What the transport leaves alone in its process.

use std::collections::HashMap;
use std::{fs, mem, ptr};

use oxccl_testkit::transport::rank::Message;
use oxccl_tests::Job;

use crate::{join, open};

fn handlers() -> Vec<libc::sighandler_t> {
    // SAFETY: the call only reads the current action.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

/// The signals that each thread blocks, by its id.
fn masks() -> HashMap<String, u64> {
    let mask = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let digits = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
        Some((task.file_name().into_string().ok()?, u64::from_str_radix(digits.trim(), 16).ok()?))
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(mask).collect()
}

#[test]
#[ignore = "needs libfabric"]
fn signals_stay_with_the_application() {
    Job::new(1).run(|_| {
        // SAFETY: it has no preconditions.
        let own = unsafe { libc::gettid() }.to_string();
        let (old_handlers, old_masks) = (handlers(), masks());
        let _endpoint = open();
        assert_eq!(handlers(), old_handlers);
        assert_eq!(masks()[&own], old_masks[&own]);
        for (_, mask) in masks().into_iter().filter(|(thread, _)| !old_masks.contains_key(thread)) {
            assert_ne!(mask & 1 << (libc::SIGINT - 1), 0, "a new thread takes signals");
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_forked_child_may_drop_the_transport() {
    Job::new(2).run(|process| {
        let (mut me, peer) = (join(process), 1 - process.index);
        me.exchange(peer, Message::new(0, 8));
        let mut status = -1;
        // SAFETY: the child only frees memory, and leaves without running exit handlers.
        unsafe {
            match libc::fork() {
                0 => {
                    me.close();
                    libc::_exit(0);
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        me.exchange(peer, Message::new(1, 100_000));
    });
}
