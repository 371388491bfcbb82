//! Gives the shared object the name that NCCL looks for. NCCL closes it with its last communicator, but
//! libfabric and the handlers of `fork` stay, so it must stay loaded too.

fn main() {
    oxccl_link::shared_object("libnccl-net.so");
}
