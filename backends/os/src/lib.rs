//! What the core and the backends need of Linux: threads, forks, mappings, sockets and shared libraries.

mod event_fd;
mod library;
mod mapping;
pub mod net;
pub mod process;

pub use event_fd::EventFd;
pub use library::Library;
pub use mapping::{Mapping, create_file, grow_file};

/// Bytes from the kernel's random source.
pub fn random<T: bytemuck::Pod>() -> oxccl_backend::Result<T> {
    use rustix::rand::{GetRandomFlags, getrandom};
    // Up to this size the kernel never returns fewer bytes than asked for.
    const { assert!(size_of::<T>() <= 256) };
    let mut value = T::zeroed();
    rustix::io::retry_on_intr(|| getrandom(bytemuck::bytes_of_mut(&mut value), GetRandomFlags::empty()))
        .map_err(|cause| oxccl_backend::Error::system("read random bytes", cause))?;
    Ok(value)
}
