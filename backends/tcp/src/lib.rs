//! The TCP transport.
//!
//! Two ranks have a connection for each stream that they use. Whoever sends first dials, and opens with
//! a hello that proves it knows the communicator's key. Nothing else is authenticated or encrypted.
//!
//! Receives are posted in the order of sends, so a message waits in the kernel until its receive comes,
//! and TCP's window is all the flow control there is.

mod connection;
mod drain;
mod endpoint;
mod hello;
mod inbox;
mod link;
mod lobby;
mod outbox;
mod transport;
mod watch;

pub use endpoint::TcpEndpoint;
