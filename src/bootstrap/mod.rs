//! How ranks find each other and become a communicator: ids, launchers, the rendezvous, and start-up.

pub(crate) mod id;
pub(crate) mod launch;
pub(crate) mod rendezvous;
pub(crate) mod startup;
