//! An open adapter: its limits, its quirks and the protection domain that all connections share.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use super::library::verbs_result;
use super::probe_region::ProbeRegion;
use super::sys::*;

const VENDOR_RXE: [u32; 2] = [0, 0xff_ffff];
const VENDOR_SIW: u32 = 0x62_6d74;

/// How far type 2 memory windows can be trusted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Windows {
    Missing,
    /// rxe checks an access against the bounds of the region under a window, not the window's.
    WholeRegion,
    Exact,
}

/// The calls that the C header inlines, from the context's table.
pub(super) struct Ops {
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    pub post_send:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    pub post_recv:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    pub alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, ibv_mw_type) -> *mut ibv_mw>,
}

/// It lives as long as the process.
pub(super) struct Device {
    pub api: &'static RdmaCore,
    pub context: *mut ibv_context,
    pub domain: *mut ibv_pd,
    pub ops: Ops,
    pub name: String,
    pub limits: ibv_device_attr,
    pub iwarp: bool,
    pub windows: Windows,
    /// The most inline bytes worth asking for. No query gives it, so refusals lower it.
    pub inline_ceiling: AtomicU32,
    probe_region: OnceLock<ProbeRegion>,
}

// SAFETY: the pointers never change or dangle, and libibverbs locks what they point to.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    /// `context` stays open for good.
    pub unsafe fn open(api: &'static RdmaCore, context: *mut ibv_context) -> io::Result<Self> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open, and `limits` is writable.
        verbs_result(unsafe { api.ibv_query_device(context, &mut limits) })?;
        // SAFETY: an open context has a table and a device, whose name is a C string.
        let (table, transport, name) = unsafe {
            let device = (*context).device;
            let name = CStr::from_ptr(api.ibv_get_device_name(device));
            ((*context).ops, (*device).transport_type, name.to_string_lossy().into_owned())
        };
        let (Some(poll_cq), Some(req_notify_cq), Some(post_send), Some(post_recv)) =
            (table.poll_cq, table.req_notify_cq, table.post_send, table.post_recv)
        else {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("{name} has no queues"),
            ));
        };
        let ops = Ops { poll_cq, req_notify_cq, post_send, post_recv, alloc_mw: table.alloc_mw };
        // SAFETY: the context is open.
        let domain = unsafe { api.ibv_alloc_pd(context) };
        if domain.is_null() {
            return Err(io::Error::last_os_error());
        }
        if limits.vendor_id == VENDOR_SIW {
            // siw's provider takes a queue that the kernel maps at offset 0x90000 for a failure,
            // which would stop a process at 24 connections. This queue, never used, spans it.
            // SAFETY: the context is open, and a queue needs no channel.
            unsafe { api.ibv_create_cq(context, 1 << 15, ptr::null_mut(), ptr::null_mut(), 0) };
        }
        // Only type 2B ties a window to both the queue pair and the domain.
        let windows = match limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B {
            0 => Windows::Missing,
            _ if VENDOR_RXE.contains(&limits.vendor_id) => Windows::WholeRegion,
            _ => Windows::Exact,
        };
        let iwarp = transport == IBV_TRANSPORT_IWARP;
        let inline_ceiling = AtomicU32::new(u32::MAX);
        let probe_region = OnceLock::new();
        Ok(Self {
            api,
            context,
            domain,
            ops,
            name,
            limits,
            iwarp,
            windows,
            inline_ceiling,
            probe_region,
        })
    }

    /// `None` unless the device is iWARP.
    pub fn probe_region(&self) -> io::Result<Option<&ProbeRegion>> {
        if self.iwarp && self.probe_region.get().is_none() {
            let _ = self.probe_region.set(ProbeRegion::new(self)?);
        }
        Ok(self.probe_region.get())
    }

    /// siw completes later work ahead of a Read, and answers no Read while one of its own waits
    /// for its turn.
    pub fn reads_complete_out_of_order(&self) -> bool {
        self.limits.vendor_id == VENDOR_SIW
    }

    /// Work of this many bytes must be signalled. siw lends the pages of longer unsignalled work
    /// to TCP, which may still read them after later work has completed.
    pub fn always_signal_from(&self) -> usize {
        if self.limits.vendor_id == VENDOR_SIW { 4096 } else { usize::MAX }
    }

    /// Whether a region can have an address of our choosing. siw accepts one and ignores it.
    pub fn honours_iova(&self) -> bool {
        self.limits.vendor_id != VENDOR_SIW
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open. The exported call fills a prefix of today's structure.
        verbs_result(unsafe {
            self.api.ibv_query_port(self.context, number, (&raw mut port).cast())
        })?;
        Ok(port)
    }
}

pub(super) fn mtu_bytes(mtu: ibv_mtu) -> Option<u32> {
    (IBV_MTU_256..=IBV_MTU_4096).contains(&mtu).then(|| 128 << mtu)
}
