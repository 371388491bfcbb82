//! A process's presence on one NIC, which all its communicators share.

mod service;
mod state;

use std::mem::{self, ManuallyDrop};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;

use oxccl_backend::{Error, Result};
use oxccl_os::EventFd;
use oxccl_os::process::{ExitHook, Generation, PerProcess, lock, spawn};

pub use state::{ChannelState, State};

use crate::Options;
use crate::fabric::{Fabric, Info, Library, ProcessGuard};
use crate::peer::Owner;
use crate::selection::uses_sockets;

/// A node's provider and location, whether it always registers, and whether it may take device memory.
type Key = (String, String, bool, bool);

type Entry = (Key, Weak<Node>);

static NODES: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();

pub struct Shared {
    state: Mutex<State>,
    alarm: EventFd,
}

/// It closes with its last channel.
pub struct Node {
    pub shared: ManuallyDrop<Arc<Shared>>,
    /// Such as "roce0", or "lo (127.0.0.1)".
    pub location: String,
    pub provider: String,
    /// Among how many ranks the host's NICs were divided when it was opened.
    pub local_ranks: usize,
    pub generation: Generation,
    thread: Option<JoinHandle<()>>,
    /// libfabric takes itself apart at exit.
    _exit: ExitHook,
}

impl Node {
    /// The process's node for that entry, if it is open.
    pub fn find(info: &Info, options: &Options) -> Option<Arc<Self>> {
        find(&lock(NODES.get()), &key(info, options))
    }

    /// The process's node for that entry, opened if need be.
    pub fn get(info: Info, options: &Options) -> Result<Arc<Self>> {
        let (provider, location) = (info.provider.clone(), location(&info, options.address));
        let mut nodes = lock(NODES.get());
        nodes.retain(|(_, node)| node.strong_count() > 0);
        let key = key(&info, options);
        if let Some(node) = find(&nodes, &key) {
            return Ok(node);
        }

        // No node may be locked under this, since a node that is locked may ask for it.
        let _guard = ProcessGuard::new();
        let fabric = open_fabric(info, options).map_err(|cause| {
            Error::new(cause.kind(), format!("{cause}, with provider {provider} on {location}"))
        })?;
        let mut state = State::new(fabric);
        state.service.descriptors = state.fabric.descriptors();
        let shared = Arc::new(Shared { state: Mutex::new(state), alarm: EventFd::new()? });
        let (served, at_exit) = (Arc::clone(&shared), Arc::downgrade(&shared));
        let node = Arc::new(Self {
            thread: Some(spawn("oxccl-ofi", Box::new(move || served.serve()))?),
            _exit: ExitHook::new(Arc::new(move || {
                at_exit.upgrade().iter().for_each(|shared| shared.end_service())
            })),
            shared: ManuallyDrop::new(shared),
            location,
            provider,
            local_ranks: options.localities.len(),
            generation: Generation::current(),
        });
        nodes.push((key, Arc::downgrade(&node)));
        Ok(node)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.shared.state)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // In a forked child, closing anything would end the parent's connections.
        if !self.generation.is_current() {
            return mem::forget(self.thread.take());
        }
        self.shared.end_service();
        let _ = self.thread.take().map(JoinHandle::join);
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.shared) };
    }
}

/// With device memory if it can be had.
fn open_fabric(info: Info, options: &Options) -> Result<Fabric<Owner>> {
    let source = uses_sockets(&info).then_some(options.address);
    if options.device_memory
        && let Some(info) = Library::get()?.with_device_memory(&info, source)
        && let Ok(fabric) = Fabric::open(info, options.always_register)
    {
        return Ok(fabric);
    }
    Fabric::open(info, options.always_register)
}

fn key(info: &Info, options: &Options) -> Key {
    (info.provider.clone(), location(info, options.address), options.always_register, options.device_memory)
}

fn find(nodes: &[Entry], key: &Key) -> Option<Arc<Node>> {
    nodes.iter().filter(|(known, _)| known == key).find_map(|(_, node)| node.upgrade())
}

fn location(info: &Info, address: IpAddr) -> String {
    if uses_sockets(info) { format!("{} ({address})", info.nic) } else { info.nic.clone() }
}
