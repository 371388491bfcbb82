//! Peers that exit, stop or die.

use std::{fs, process};

use oxccl_backend::transport::MAX_TRANSFER;
use oxccl_testkit::transport::rank::{BLANK, MOMENT, Message};
use oxccl_tests::Job;

use crate::join;

/// The shm provider leaves the files of a process that ends without closing its endpoints.
fn remove_files_of(pid: &str) {
    for file in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(&format!("{pid}:")) {
            fs::remove_file(file.path()).unwrap();
        }
    }
}

/// Either side ends the moment that its own transfers have finished, without closing anything.
#[test]
#[ignore = "needs libfabric"]
fn a_rank_may_exit_at_once() {
    for (leaver, bytes) in
        [0, 1].into_iter().flat_map(|rank| [8, 20_000, MAX_TRANSFER].map(|bytes| (rank, bytes)))
    {
        Job::new(2).run(|rank| {
            let mut me = join(rank);
            rank.signal_with(&format!("pid {}", rank.index), &process::id().to_string());
            if rank.index != leaver {
                me.poll_for(MOMENT / 4);
            }
            for message in (0..4).map(|number| Message::new(number, bytes)) {
                if rank.index == 0 { me.send_now(1, message) } else { me.receive_now(0, message) }
            }
            if rank.index == leaver {
                // SAFETY: it may be called at any time.
                unsafe { libc::_exit(0) };
            }
            remove_files_of(&rank.wait_for(&format!("pid {leaver}")));
        });
    }
}

#[test]
#[ignore = "needs libfabric"]
fn abandon_returns_whatever_became_of_the_peer() {
    for dies in [false, true] {
        Job::new(2).supervise(
            |rank| {
                let mut me = join(rank);
                me.exchange(1 - rank.index, Message::new(99, 8));
                let messages = (0..8).map(|number| Message::new(number, MAX_TRANSFER));
                if rank.index == 1 {
                    messages.for_each(|message| _ = me.send(0, message));
                    rank.signal_with("sending", &process::id().to_string());
                    rank.hang();
                }
                rank.wait_for("sending");
                let receives: Vec<_> = messages.clone().map(|message| me.receive(1, message)).collect();
                messages.for_each(|message| _ = me.send(1, message));
                rank.signal("posted");
                rank.wait_for("struck");
                me.poll_for(MOMENT);
                me.transport().abandon();
                me.close();
                for receive in
                    receives.into_iter().filter(|&receive| matches!(me.outcome(receive), Some(Ok(()))))
                {
                    assert!(me.buffer(receive).iter().any(|&byte| byte != BLANK));
                }
                rank.signal("abandoned");
            },
            |job| {
                let pid = job.wait_for("sending");
                job.wait_for("posted");
                if dies {
                    job.kill(1)
                } else {
                    job.stop(1)
                }
                job.signal("struck");
                job.wait_for("abandoned");
                if !dies {
                    job.kill(1);
                }
                remove_files_of(&pid);
            },
        );
    }
}
