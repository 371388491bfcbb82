//! TCP between processes: the transport, and the channels that carry the core's control messages.
//!
//! A process has one *node*: two listeners and a thread, which all its communicators share. Two nodes that talk have
//! a *session*: one control connection, which the thread reads, and data connections, which the callers of
//! [`Transport::poll`](oxccl_backend::transport::Transport::poll) read. A communicator joins the node as a
//! [`Member`], and opens *channels* to its peers within the sessions. So a communicator costs no descriptor and no thread.
//!
//! Both ends of a channel prove that they hold its communicator's key, so sharing a session gives no communicator
//! access to another. Each data channel has its own flow control, so none can block another.
//!
//! Long messages are striped over as many data connections as pay, and over every interface that reaches the peer. If a
//! path fails, its connections move to another.
//!
//! Locks are taken in this order: the node's state, a session's data side, its control connection.

mod byte_queue;
mod connection;
mod control;
mod data;
pub mod encryption;
mod failover;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod mailbox;
mod member;
mod node;
mod poller;
mod transport;
mod wire;

pub use control::MAX_MESSAGE;
pub use handshake::Address;
pub use mailbox::{ChannelId, Event};
pub use member::Member;
pub use node::Options;
pub use transport::TcpEndpoint;
