//! A client of PMIx, through the launcher's own library.
//!
//! The library counts its users, and takes leave of the launcher when the last has gone.

mod abi;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString, c_int};
use std::ptr;

use oxccl_backend::{Result, error};
use oxccl_os::Library;

use super::exchange::{self, Store};
use super::{Launch, mpi};
use abi::{Functions, Info, Proc, Value};

pub(super) const NAMESPACE: &str = "PMIX_NAMESPACE";

const LIBRARY: &CStr = c"libpmix.so.2";

struct Client {
    pmix: Functions,
    own: Proc,
}

pub(super) fn is_installed() -> bool {
    can_open(0)
}

/// Leaves the library as it was, loaded or not.
fn can_open(flags: c_int) -> bool {
    // SAFETY: the library starts nothing when it is loaded, and nothing of it is used.
    unsafe { Library::open(LIBRARY, libc::RTLD_LAZY | flags).map(|library| library.close()).is_ok() }
}

/// Whether MPI has loaded the library, but is not using it now.
///
/// Open MPI 5.0.11 cannot start if somebody else has initialised it, and its PMIx corrupts the heap if
/// it is initialised again after its end.
pub(super) fn is_reserved() -> bool {
    mpi::state().is_some() && can_open(libc::RTLD_NOLOAD) && load().is_ok_and(|pmix| !is_initialized(&pmix))
}

fn is_initialized(pmix: &Functions) -> bool {
    // SAFETY: it may be called at any time.
    unsafe { (pmix.initialized)() != 0 }
}

pub(super) fn exchange(key: &str) -> Result<Launch> {
    let mut client = Client { pmix: load()?, own: Proc { nspace: [0; 256], rank: 0 } };
    let is_first = !is_initialized(&client.pmix);
    client.init()?;
    // If MPI came first, the library may run on MPI's threads, and must end when they do.
    if is_first {
        client.init()?;
        exchange::at_exit(|| drop(load().map(|pmix| finalize(&pmix))));
    }
    let launch = client.count(abi::JOB_SIZE).and_then(|size| {
        let (rank, is_one_host) = (client.own.rank as usize, client.count(abi::LOCAL_SIZE) == Ok(size));
        exchange::share(&mut client, key, rank, size, is_one_host)
    });
    finalize(&client.pmix);
    launch
}

/// The library is never unloaded, because it starts threads.
fn load() -> Result<Functions> {
    // SAFETY: the library starts nothing when it is loaded, and the types are those of the header.
    let load = || unsafe {
        // Some builds have plugins that expect the library's symbols to be global.
        let library = Library::open(LIBRARY, libc::RTLD_NOW | libc::RTLD_GLOBAL)?;
        Ok(Functions {
            initialized: library.symbol(c"PMIx_Initialized")?,
            init: library.symbol(c"PMIx_Init")?,
            finalize: library.symbol(c"PMIx_Finalize")?,
            put: library.symbol(c"PMIx_Put")?,
            commit: library.symbol(c"PMIx_Commit")?,
            fence: library.symbol(c"PMIx_Fence")?,
            get: library.symbol(c"PMIx_Get")?,
            error_string: library.symbol(c"PMIx_Error_string")?,
        })
    };
    load().map_err(|cause: String| {
        error!(System, "this launcher needs its libpmix.so.2 on LD_LIBRARY_PATH: {cause}")
    })
}

fn finalize(pmix: &Functions) {
    // SAFETY: each call matches one to `init`.
    unsafe { (pmix.finalize)(ptr::null(), 0) };
}

impl Client {
    fn init(&mut self) -> Result<()> {
        // SAFETY: it fills `own`.
        let status = unsafe { (self.pmix.init)(&mut self.own, ptr::null_mut(), 0) };
        self.check("PMIx_Init", status)
    }

    fn count(&self, key: &CStr) -> Result<usize> {
        Ok(self.fetch(abi::RANK_WILDCARD, key, abi::UINT32)? as u32 as usize)
    }

    /// The first word of a value. If that is a pointer, the caller frees it.
    fn fetch(&self, rank: u32, key: &CStr, kind: u16) -> Result<usize> {
        let (owner, mut found) = (Proc { rank, ..self.own }, ptr::null_mut());
        // SAFETY: on success it gives a value from `malloc`, which is ours. Only its head is read.
        unsafe {
            self.check("PMIx_Get", (self.pmix.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut found))?;
            let word = (!found.is_null() && (*found).kind == kind).then(|| (*found).data[0]);
            libc::free(found.cast());
            word.filter(|&word| word != 0)
                .ok_or_else(|| error!(System, "PMIx has no proper value for {key:?}"))
        }
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.pmix.error_string)(status)) }.to_string_lossy();
        Err(error!(System, "the launcher's {function} has failed: {cause}"))
    }
}

impl Store for Client {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let (key, text) = (c_string(key), c_string(value));
        let mut value = Value { kind: abi::STRING, data: [text.as_ptr().expose_provenance(), 0, 0] };
        // SAFETY: it copies the key and the value.
        self.check("PMIx_Put", unsafe { (self.pmix.put)(abi::GLOBAL, key.as_ptr(), &mut value) })
    }

    fn barrier(&mut self) -> Result<()> {
        let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: abi::BOOL, data: [1, 0, 0] } };
        collect.key[..abi::COLLECT_DATA.count_bytes()].copy_from_slice(abi::COLLECT_DATA.to_bytes());
        // SAFETY: the library is initialised. No list of processes means the whole job.
        unsafe {
            self.check("PMIx_Commit", (self.pmix.commit)())?;
            self.check("PMIx_Fence", (self.pmix.fence)(ptr::null(), 0, &collect, 1))
        }
    }

    fn get(&mut self, key: &str) -> Result<String> {
        let text = ptr::with_exposed_provenance_mut(self.fetch(0, &c_string(key), abi::STRING)?);
        // SAFETY: it is a C string from `malloc`, which is ours.
        unsafe {
            let value = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            Ok(value)
        }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("keys and ids hold no NUL")
}
