//! The system calls that no library offers safely. All of nodeward's `unsafe` is here.
#![allow(unsafe_code)]

pub mod gss;
pub mod tap;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};

// Each shared library adds about a tenth of a millisecond to every command. These two items keep
// libgcc_s and libm, of which only the unwinder and `pow` are used, from being loaded.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

// SAFETY: it has the signature and the meaning of C's `pow`, whose name it takes.
#[unsafe(no_mangle)]
extern "C" fn pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}

/// The kernel's `struct clone_args`, as far as `cgroup` (Linux 5.7).
#[repr(C, align(8))]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Runs `child` in a new process, which exits with what it returns. The caller has one thread.
///
/// With `cgroup`, a directory of the v2 hierarchy, the process is born there if the kernel can do
/// that, and `child` is told whether it was. Moving in afterwards waits for an RCU grace period.
pub fn fork(cgroup: Option<BorrowedFd>, child: impl FnOnce(bool) -> i32) -> io::Result<Pid> {
    let mut pid = -1;
    if let Some(cgroup) = cgroup {
        let args = CloneArgs {
            flags: CLONE_INTO_CGROUP,
            exit_signal: libc::SIGCHLD as u64,
            cgroup: cgroup.as_raw_fd() as u64,
            ..CloneArgs::default()
        };
        // SAFETY: `args` has the size given. Without CLONE_VM this is a fork, and no other thread
        // exists to hold a lock that the child would need.
        pid = unsafe { libc::syscall(libc::SYS_clone3, &args, size_of::<CloneArgs>()) } as i32;
    }
    let born_there = pid >= 0;
    if !born_there {
        // SAFETY: as above, the caller has one thread.
        pid = unsafe { libc::fork() };
    }
    match pid {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            // A panic must not unwind into the frames that belong to the parent.
            let status = catch_unwind(AssertUnwindSafe(|| child(born_there)));
            // SAFETY: `_exit` has no preconditions, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(status.unwrap_or(crate::container::OWN_FAILURE)) }
        }
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Closes every descriptor above standard error except `keep`. Only for the child of [`fork`],
/// before it opens anything: the owners of these descriptors are in frames that never resume.
pub fn close_inherited(keep: &[BorrowedFd]) -> io::Result<()> {
    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            close_range(first, kept - 1)?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

fn close_range(first: u32, last: u32) -> io::Result<()> {
    // SAFETY: nothing uses these descriptors again; see `close_inherited`.
    if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0 {
        return Ok(());
    }
    // Before Linux 5.9 there is no close_range.
    let open: Vec<u32> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|fd| (first..=last).contains(fd)) {
        // SAFETY: as above. The listing's own descriptor is closed already, which gives EBADF.
        unsafe { libc::close(fd as i32) };
    }
    Ok(())
}

/// Gives the signal with this number its default action. An ignored signal survives `execve`.
pub fn default_action(signal: i32) {
    // The kernel's `struct sigaction` is all zeros for SIG_DFL, and no larger than this. The C
    // library's wrapper would refuse the two signals that it reserves, which can be ignored too.
    let action = [0u64; 4];
    // SAFETY: `action` outlives the call, and installs no handler.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &action, 0usize, 8usize) };
}

/// Lets a signal that this thread has blocked act on the process, as if it had never been blocked.
/// For one that stops the process, this returns once it is continued.
pub fn raise(signal: Signal) {
    let only = nix::sys::signal::SigSet::from(signal);
    let _ = only.thread_unblock();
    let _ = nix::sys::signal::raise(signal);
    let _ = only.thread_block();
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Sets a variable, for a library that is told things in no other way. The caller has one thread.
pub fn set_variable(name: &str, value: &str) {
    // SAFETY: no other thread exists to read the environment meanwhile.
    unsafe { std::env::set_var(name, value) };
}

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Has `program` decide which devices a v2 cgroup may open. One that is `replaceable` takes the place
/// of an earlier such, and gives way to any below. The filters that systemd attaches above still hold.
pub fn attach_device_filter(
    cgroup: BorrowedFd,
    program: &[[u8; 8]],
    replaceable: bool,
) -> io::Result<()> {
    const PROG_LOAD: u32 = 5;
    const PROG_ATTACH: u32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const CGROUP_DEVICE: u32 = 6;
    const ALLOW_OVERRIDE: u32 = 1;
    const ALLOW_MULTI: u32 = 2;
    /// The start of `bpf_attr` for a load: type, length, instructions, licence.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);

    let (code, licence) = (program.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
    let load = Load(PROG_TYPE_CGROUP_DEVICE, program.len() as u32, code, licence);
    // SAFETY: the kernel only reads `load` and what it points to, which outlive the call. On success
    // the result is a new descriptor that nothing else owns.
    let loaded = unsafe {
        let fd = checked(libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &load,
            size_of::<Load>(),
        ))?;
        OwnedFd::from_raw_fd(fd as i32)
    };
    let flags = if replaceable {
        ALLOW_OVERRIDE
    } else {
        ALLOW_MULTI
    };
    let attach = [
        cgroup.as_raw_fd() as u32,
        loaded.as_raw_fd() as u32,
        CGROUP_DEVICE,
        flags,
    ];
    // SAFETY: the kernel only reads `attach`, which holds no pointer.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach)) })
        .map(drop)
}

/// Puts an empty directory, and all that is later made in it, in a quota project.
pub fn set_project(dir: BorrowedFd, project: u32) -> io::Result<()> {
    /// `struct fsxattr`: the flags come first, and the project is fourth.
    type Attributes = [u32; 7];
    const GET: Opcode = opcode::read::<Attributes>(b'X', 31);
    const SET: Opcode = opcode::write::<Attributes>(b'X', 32);
    const INHERIT: u32 = 0x200;
    // SAFETY: both requests take a `struct fsxattr`, in which any bits are valid.
    unsafe {
        let mut attributes = ioctl(dir, Getter::<GET, Attributes>::new())?;
        (attributes[0], attributes[3]) = (attributes[0] | INHERIT, project);
        Ok(ioctl(dir, Setter::<SET, Attributes>::new(attributes))?)
    }
}

/// Sets the limit of a quota project on the filesystem of `file`. 0 is no limit. This takes Linux 5.14.
pub fn set_project_quota(file: BorrowedFd, project: u32, bytes: u64) -> io::Result<()> {
    const PROJECT: i32 = 2;
    /// `struct if_dqblk`: the hard limit in KiB, seven other numbers, and which of them count.
    #[repr(C, align(8))]
    struct Quota(u64, [u64; 7], u32);
    let quota = Quota(bytes.div_ceil(1024), [0; 7], libc::QIF_BLIMITS);
    let set = libc::QCMD(libc::Q_SETQUOTA, PROJECT);
    // SAFETY: the kernel only reads `quota`, which outlives the call.
    checked(unsafe {
        libc::syscall(
            libc::SYS_quotactl_fd,
            file.as_raw_fd(),
            set,
            project,
            &quota,
        )
    })
    .map(drop)
}

/// Reads the SMART and health page of an NVMe disk's controller.
pub fn nvme_health_page(disk: BorrowedFd) -> io::Result<[u8; 512]> {
    /// `struct nvme_passthru_cmd`
    #[repr(C)]
    #[derive(Default)]
    struct Command {
        opcode: [u8; 4],
        namespace: u32,
        unused: [u64; 2],
        data: u64,
        lengths: [u32; 2],
        words: [u32; 6],
        timeout_and_result: [u32; 2],
    }
    const ADMIN_COMMAND: Opcode = opcode::read_write::<Command>(b'N', 0x41);
    const GET_LOG_PAGE: u8 = 2;
    const HEALTH: u32 = 2;
    /// Leaves an event that the controller has raised for whoever handles those.
    const RETAIN_EVENT: u32 = 1 << 15;
    let mut page = [0; 512];
    let mut command = Command {
        opcode: [GET_LOG_PAGE, 0, 0, 0],
        namespace: u32::MAX,
        data: page.as_mut_ptr() as u64,
        lengths: [0, 512],
        words: [(512 / 4 - 1) << 16 | RETAIN_EVENT | HEALTH, 0, 0, 0, 0, 0],
        ..Command::default()
    };
    // SAFETY: the kernel writes 512 bytes to `page` and a result to `command`. Both outlive the call.
    match checked(unsafe { libc::ioctl(disk.as_raw_fd(), ADMIN_COMMAND as _, &mut command) })? {
        0 => Ok(page),
        status => Err(io::Error::other(format!("NVMe status {status:#x}"))),
    }
}

/// The GPU instance and compute instance of a MIG slice, for which nvml-wrapper has no call.
pub fn mig_instances(slice: &nvml_wrapper::Device) -> Option<[u32; 2]> {
    let library = slice.nvml().lib();
    let [gpu, compute] = [
        &library.nvmlDeviceGetGpuInstanceId,
        &library.nvmlDeviceGetComputeInstanceId,
    ]
    .map(|call| {
        let (call, mut id) = (call.as_ref().ok()?, 0);
        // SAFETY: the handle lives as long as `slice`, and the call writes one integer.
        (unsafe { call(slice.handle(), &mut id) } == 0).then_some(id)
    });
    Some([gpu?, compute?])
}
