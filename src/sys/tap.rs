//! Shows a [`Tap`] what a thread sends and receives on its sockets, and lets it refuse that.
//!
//! This is for a library that opens sockets of its own and takes no wrapper for them. The standard
//! library moves a socket's bytes with C's `send` and `recv`, whose names are taken here. On a
//! thread without a tap, the two do only what C's do.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{ptr, slice};

use nix::errno::Errno;

/// Where it says no, the call fails with `EPROTO`.
pub trait Tap: Send + Sync {
    /// The same bytes come again if the socket does not take them.
    fn may_send(&self, socket: BorrowedFd, bytes: &[u8]) -> bool;
    /// The caller gets the bytes as this leaves them.
    fn may_receive(&self, socket: BorrowedFd, bytes: &mut [u8]) -> bool;
}

thread_local! {
    // With no destructor, it can be read in a signal handler, where tokio calls `send`.
    static TAP: ManuallyDrop<Cell<Option<Arc<dyn Tap>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Sets this thread's tap, and gives the one that it had. Unset it before the thread ends.
pub fn replace(tap: Option<Arc<dyn Tap>>) -> Option<Arc<dyn Tap>> {
    TAP.with(|it| it.replace(tap))
}

/// The tap is off while it is asked, so it may use sockets itself.
fn is_refused(allows: impl FnOnce(&dyn Tap) -> bool) -> bool {
    let Some(tap) = replace(None) else {
        return false;
    };
    let is_allowed = allows(&*tap);
    replace(Some(tap));
    if !is_allowed {
        Errno::EPROTO.set();
    }
    !is_allowed
}

// SAFETY: it has the signature and the meaning of C's `send`, whose name it takes.
#[unsafe(no_mangle)]
unsafe extern "C" fn send(fd: c_int, buffer: *const c_void, length: usize, flags: c_int) -> isize {
    let allows = |tap: &dyn Tap| {
        // SAFETY: the caller lends its socket, and `length` bytes at `buffer`.
        let (socket, bytes) = unsafe {
            (
                BorrowedFd::borrow_raw(fd),
                slice::from_raw_parts(buffer.cast(), length),
            )
        };
        tap.may_send(socket, bytes)
    };
    if fd >= 0 && length > 0 && is_refused(allows) {
        return -1;
    }
    // SAFETY: with no address, `sendto` asks of its caller what `send` does.
    unsafe { libc::sendto(fd, buffer, length, flags, ptr::null(), 0) }
}

// SAFETY: it has the signature and the meaning of C's `recv`, whose name it takes.
#[unsafe(no_mangle)]
unsafe extern "C" fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize {
    // SAFETY: with no address, `recvfrom` asks of its caller what `recv` does.
    let count =
        unsafe { libc::recvfrom(fd, buffer, length, flags, ptr::null_mut(), ptr::null_mut()) };
    let filled = usize::try_from(count).unwrap_or(0).min(length);
    let allows = |tap: &dyn Tap| {
        // SAFETY: the kernel has just written `filled` bytes at `buffer`, from that socket.
        let (socket, bytes) = unsafe {
            (
                BorrowedFd::borrow_raw(fd),
                slice::from_raw_parts_mut(buffer.cast(), filled),
            )
        };
        tap.may_receive(socket, bytes)
    };
    if filled > 0 && is_refused(allows) {
        -1
    } else {
        count
    }
}
