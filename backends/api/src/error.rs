//! The one error type of the library.

use std::sync::Arc;
use std::{fmt, io};

/// The result of anything in oxccl that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is invalid. Nothing was sent.
    InvalidArgument,
    /// The call is not allowed in this state, such as on a communicator inherited through `fork`.
    InvalidUsage,
    /// Ranks disagree about a call, or about their ranks, number or settings.
    Mismatch,
    /// A rank that the call needs has died or left.
    RankLost,
    /// A wait outlasted the timeout.
    Timeout,
    /// A rank aborted the communicator.
    Aborted,
    /// Memory could not be allocated.
    OutOfMemory,
    /// The operating system refused something.
    System,
    /// A compute device failed.
    Device,
    /// A fault in oxccl itself.
    Internal,
    /// Too few ranks took part in a shrink.
    NoQuorum,
    /// The other ranks have shrunk the communicator without this one.
    Excluded,
}

impl ErrorKind {
    /// The kind whose discriminant another rank sent.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Self {
        use ErrorKind::*;
        [InvalidArgument, InvalidUsage, Mismatch, RankLost, Timeout, Aborted, OutOfMemory, System, Device]
            .into_iter()
            .chain([NoQuorum, Excluded])
            .find(|&kind| kind as u8 == code)
            .unwrap_or(Internal)
    }
}

/// A kind, and a sentence that names the cause.
// One pointer wide, so that `Result<()>` travels in a register.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// An error of `kind` that prints as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into())))
    }

    /// The body of [`error!`](crate::error), which is used too often to be inlined.
    #[doc(hidden)]
    #[cold]
    #[inline(never)]
    pub fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }

    /// The error of a system call that was made to `action`, as in "cannot open a socket: ...".
    #[cold]
    pub fn system(action: &str, cause: impl Into<io::Error>) -> Self {
        Self::of_system(action, &cause.into())
    }

    #[inline(never)]
    fn of_system(action: &str, cause: &io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::System,
        };
        Self::new(kind, format!("cannot {action}: {cause}"))
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The cause, in words.
    pub fn message(&self) -> &str {
        &self.0.1
    }
}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::formatted($crate::ErrorKind::$kind, ::std::format_args!($($message)+))
    };
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.message())
    }
}

impl std::error::Error for Error {}
