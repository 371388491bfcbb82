//! Every way in which a rank can wait for a peer, all at once.

use std::thread;

use oxccl::{Batch, Communicator, Error, Input, Op, Operation, Result, SharedBuffer, Window};

use crate::LARGE;

/// A communicator for one wait, since an error ends it.
pub struct Stage {
    pub comm: Communicator,
    registered: SharedBuffer<u32>,
    _window: Window,
}

type Wait = fn(&Stage, peer: usize) -> Result<()>;

const WAITS: &[(&str, Wait)] = &[
    ("barrier", |stage, _| stage.comm.barrier()),
    ("small all-reduce", |stage, _| stage.comm.all_reduce(&mut [1u32], Op::Sum)),
    ("large all-reduce", |stage, _| stage.comm.all_reduce(vec![1u32; LARGE / 16], Op::Sum)),
    ("negotiation", |Stage { comm, .. }, _| {
        let ones = vec![1; comm.size()];
        comm.all_to_all_v(vec![0u8; comm.size()], &ones, &ones)
    }),
    ("root that runs ahead", |Stage { comm, .. }, peer| {
        let mut data = [0u32; 1000];
        loop {
            comm.broadcast(&mut data, (peer + 1) % comm.size())?;
        }
    }),
    ("send", |stage, peer| stage.comm.send(vec![1u32; LARGE], peer)),
    ("send from a window", |stage, peer| stage.comm.send(&stage.registered, peer)),
    ("receive", |stage, peer| stage.comm.recv(&mut [0u8], peer)),
    ("request", |stage, _| Ok(stage.comm.start(Operation::Barrier, ()).wait()?)),
    ("flush", |stage, from| {
        let _request = stage.comm.start(Operation::Recv { from }, [0u8]);
        stage.comm.flush()
    }),
    ("batch", |stage, peer| {
        let mut batch = Batch::new();
        batch.add(&stage.comm, Operation::Send { to: peer }, Input([0u8]))?;
        batch.add(&stage.comm, Operation::Recv { from: peer }, [0u8])?;
        batch.run()
    }),
    ("split", |stage, _| stage.comm.split(Some(0), 0).map(drop)),
    ("register", |stage, _| stage.comm.register(&stage.registered).map(drop)),
];

/// A collective. It calls `join` once for each wait.
pub fn prepare(join: impl Fn() -> Communicator) -> Vec<Stage> {
    let stage = |_| {
        let (comm, registered) = (join(), SharedBuffer::new(LARGE).unwrap());
        Stage { _window: comm.register(&registered).unwrap(), comm, registered }
    };
    WAITS.iter().map(stage).collect()
}

/// Waits in every way for a `peer` that does nothing, and gives each error to `check`.
pub fn fail_all(stages: &[Stage], peer: usize, check: impl Fn(Error) + Sync) {
    thread::scope(|scope| {
        for (stage, &(name, wait)) in stages.iter().zip(WAITS) {
            let check = &check;
            let body = move || {
                let error = wait(stage, peer).unwrap_err();
                assert_eq!(stage.comm.barrier(), Err(error.clone()), "a later call has the first error");
                assert_eq!(stage.comm.status(), Err(error.clone()));
                check(error);
            };
            thread::Builder::new().name(name.into()).spawn_scoped(scope, body).unwrap();
        }
    });
}
