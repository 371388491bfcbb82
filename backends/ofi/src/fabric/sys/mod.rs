//! The part of libfabric's ABI that the transport uses, under its C names.
//!
//! A structure that libfabric allocates is declared only up to the last member that is used.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

#[cfg(test)]
mod tests;

/// Declares constants, and lists them for the test against the real headers.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Declares structures, and lists their members' offsets and sizes for the same test.
macro_rules! structures {
    ($($(#[$attribute:meta])* struct $name:ident { $($member:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            $(#[$attribute])*
            pub struct $name { $(pub $member: $type),* }
        )*

        #[cfg(test)]
        const MEMBERS: &[(&str, &str, usize, usize)] = &[$($(
            (stringify!($name), stringify!($member), std::mem::offset_of!($name, $member), size_of::<$type>()),
        )*)*];
    };
}

pub type fi_addr_t = u64;
type Pointer = *mut c_void;
/// A member that only takes up room here.
type Unused = usize;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_COMPLETION: u64 = 1 << 24;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_HMEM: u64 = 1 << 47;
    FI_NUMERICHOST: u64 = 1 << 55;
    FI_SOURCE: u64 = 1 << 57;

    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_CONTEXT: u64 = 1 << 59;

    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;

    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
    FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;

    FI_SHARED_CONTEXT: usize = usize::MAX;

    FI_EP_MSG: c_int = 1;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_CQ_FORMAT_DATA: c_int = 3;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;

    FI_OPT_ENDPOINT: c_int = 0;
    FI_HMEM_CUDA: c_int = 1;
    FI_HMEM_ZE: c_int = 3;

    FI_CONNREQ: u32 = 1;
    FI_CONNECTED: u32 = 2;
    FI_SHUTDOWN: u32 = 3;

    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_EAVAIL: c_int = 259;
    FI_ENOKEY: c_int = 266;
}

// What libfabric 1.20 has added for device memory. The headers of the test may be older.
pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;

#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: *mut u8,
}

/// It has room for the members of later versions, which some providers copy whatever version was asked for.
#[repr(C)]
pub struct Padded<T>(pub T, pub [usize; 8]);

structures! {
    struct fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Unused,
        dest_addr: *const u8,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
    }

    struct fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
    }

    struct fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
    }

    struct fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
    }

    struct fi_domain_attr {
        domain: Unused,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
    }

    struct fi_fabric_attr {
        fabric: Unused,
        name: *mut c_char,
        prov_name: *mut c_char,
    }

    struct fid {
        fclass: usize,
        context: Unused,
        ops: *const fi_ops,
    }

    struct fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Pointer) -> c_int,
    }

    struct fid_fabric {
        fid: fid,
        ops: *const fi_ops_fabric,
    }

    struct fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Pointer) -> c_int,
        passive_ep: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_pep, Pointer) -> c_int,
        eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Pointer) -> c_int,
        wait_open: Unused,
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }

    struct fid_domain {
        fid: fid,
        ops: *const fi_ops_domain,
        mr: *const fi_ops_mr,
    }

    struct fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Pointer) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Pointer) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Pointer) -> c_int,
        scalable_ep: Unused,
        cntr_open: Unused,
        poll_open: Unused,
        stx_ctx: Unused,
        srx_ctx: unsafe extern "C" fn(*mut fid_domain, *mut fi_rx_attr, *mut *mut fid_ep, Pointer) -> c_int,
    }

    struct fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(
            domain: *mut fid, buffer: Pointer, bytes: usize, access: u64, offset: u64, key: u64, flags: u64,
            region: *mut *mut fid_mr, context: Pointer,
        ) -> c_int,
        regv: Unused,
        regattr: unsafe extern "C" fn(*mut fid, *const Padded<fi_mr_attr>, u64, *mut *mut fid_mr) -> c_int,
    }

    #[derive(Default)]
    struct fi_mr_attr {
        mr_iov: *const fi_mr_dmabuf,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: Unused,
        auth_key_size: usize,
        auth_key: Unused,
        iface: c_int,
        device: u64,
    }

    struct fid_mr {
        fid: fid,
        mem_desc: Pointer,
        key: u64,
    }

    #[derive(Default)]
    struct fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: Unused,
        map_addr: Unused,
        flags: u64,
    }

    struct fid_av {
        fid: fid,
        ops: *const fi_ops_av,
    }

    struct fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut fi_addr_t, u64, Pointer) -> c_int,
    }

    #[derive(Default)]
    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Unused,
    }

    struct fid_cq {
        fid: fid,
        ops: *const fi_ops_cq,
    }

    struct fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_data_entry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }

    #[derive(Clone, Copy, Default)]
    struct fi_cq_data_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: Unused,
        data: u64,
    }

    #[derive(Clone, Copy, Default)]
    struct fi_cq_err_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: Unused,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: Unused,
        err_data_size: usize,
    }

    #[derive(Default)]
    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_set: Unused,
    }

    struct fid_eq {
        fid: fid,
        ops: *const fi_ops_eq,
    }

    struct fi_ops_eq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_eq, *mut u32, *mut fi_eq_cm_entry, usize, u64) -> isize,
        readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
    }

    #[derive(Default)]
    struct fi_eq_cm_entry {
        fid: *mut fid,
        info: *mut fi_info,
    }

    #[derive(Default)]
    struct fi_eq_err_entry {
        fid: *mut fid,
        context: Unused,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: Unused,
        err_data_size: usize,
    }

    struct fid_pep {
        fid: fid,
        ops: Unused,
        cm: *const fi_ops_cm,
    }

    struct fi_ops_ep {
        size: usize,
        cancel: Unused,
        getopt: Unused,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const bool, usize) -> c_int,
    }

    struct fid_ep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
        msg: *const fi_ops_msg,
        rma: *const fi_ops_rma,
    }

    struct fi_ops_cm {
        size: usize,
        setname: Unused,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
        getpeer: Unused,
        connect: unsafe extern "C" fn(*mut fid_ep, *const u8, *const u8, usize) -> c_int,
        listen: unsafe extern "C" fn(*mut fid_pep) -> c_int,
        accept: unsafe extern "C" fn(*mut fid_ep, *const u8, usize) -> c_int,
        reject: unsafe extern "C" fn(*mut fid_pep, *mut fid, *const u8, usize) -> c_int,
        shutdown: unsafe extern "C" fn(*mut fid_ep, u64) -> c_int,
    }

    struct fi_msg {
        msg_iov: *const libc::iovec,
        desc: *mut Pointer,
        iov_count: usize,
        addr: fi_addr_t,
        context: *mut fi_context2,
        data: u64,
    }

    struct fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(
            endpoint: *mut fid_ep, buffer: *mut u8, bytes: usize, descriptor: Pointer, source: fi_addr_t,
            context: *mut fi_context2,
        ) -> isize,
        recvv: Unused,
        recvmsg: Unused,
        send: unsafe extern "C" fn(
            endpoint: *mut fid_ep, buffer: *const u8, bytes: usize, descriptor: Pointer, target: fi_addr_t,
            context: *mut fi_context2,
        ) -> isize,
        sendv: Unused,
        sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
    }

    struct fi_ops_rma {
        size: usize,
        read: unsafe extern "C" fn(
            endpoint: *mut fid_ep, buffer: *mut u8, bytes: usize, descriptor: Pointer, source: fi_addr_t,
            address: u64, key: u64, context: *mut fi_context2,
        ) -> isize,
        readv: Unused,
        readmsg: Unused,
        write: unsafe extern "C" fn(
            endpoint: *mut fid_ep, buffer: *const u8, bytes: usize, descriptor: Pointer, target: fi_addr_t,
            address: u64, key: u64, context: *mut fi_context2,
        ) -> isize,
        writev: Unused,
        writemsg: Unused,
        inject: Unused,
        writedata: unsafe extern "C" fn(
            endpoint: *mut fid_ep, buffer: *const u8, bytes: usize, descriptor: Pointer, data: u64,
            target: fi_addr_t, address: u64, key: u64, context: *mut fi_context2,
        ) -> isize,
    }

    #[derive(Default)]
    struct fi_context2 {
        internal: [usize; 8],
    }
}

pub type fi_version = unsafe extern "C" fn() -> u32;
pub type fi_strerror = unsafe extern "C" fn(c_int) -> *const c_char;
pub type fi_dupinfo = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
pub type fi_freeinfo = unsafe extern "C" fn(*mut fi_info);
pub type fi_fabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Pointer) -> c_int;
pub type fi_getinfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
