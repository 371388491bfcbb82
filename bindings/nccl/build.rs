//! Gives the shared object NCCL's name.

fn main() {
    oxccl_link::shared_object("libnccl.so.2");
}
