//! The TCP transport, and the sockets that start-up shares with it.

pub mod net;
