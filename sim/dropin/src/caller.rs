//! Who called the library. A stack walk would cost more than a post does, so each entry point
//! starts with a few instructions that note its return address.

use std::cell::Cell;

/// A call's place in a process of the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Caller {
    pub pid: i32,
    /// The return address, and the next one if the first frame is small enough to be one of
    /// `verbs.h`'s inline functions, which an unoptimised build keeps.
    pub returns: [usize; 2],
}

thread_local! {
    static RETURNS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

/// What [`detour`] saves. Changes to `arguments` reach the target.
#[repr(C)]
pub struct Frame {
    pub arguments: [usize; 6],
    return_address: usize,
}

const WRAPPER_FRAME_BYTES: usize = 256;

impl Frame {
    /// Makes this the thread's present call.
    pub fn note(&self, frame_pointer: *const usize) {
        let distance = frame_pointer.addr().wrapping_sub((&raw const *self).addr());
        let outer = match distance < WRAPPER_FRAME_BYTES && frame_pointer.is_aligned() {
            // SAFETY: the address is just above this frame, on the thread's stack.
            true => unsafe { frame_pointer.add(1).read() },
            false => 0,
        };
        RETURNS.set([self.return_address, outer]);
    }
}

impl Caller {
    /// This thread's present call.
    pub fn current(pid: i32) -> Self {
        let returns = RETURNS.get();
        Self { pid, returns }
    }
}

/// The body of a naked function. It asks `$route(&mut Frame, frame pointer)` for a function and
/// jumps there, so that the target sees the original caller.
#[cfg(target_arch = "x86_64")]
macro_rules! detour {
    ($route:path) => {
        std::arch::naked_asm!(
            "push r9; push r8; push rcx; push rdx; push rsi; push rdi",
            "mov rdi, rsp; mov rsi, rbp",
            "push rax; call {route}; pop rdi",
            "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9",
            "jmp rax",
            route = sym $route,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! detour {
    ($route:path) => {
        std::arch::naked_asm!(
            "stp x0, x1, [sp, #-64]!; stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]",
            "str x30, [sp, #48]; mov x0, sp; mov x1, x29",
            "bl {route}",
            "mov x16, x0; ldr x30, [sp, #48]",
            "ldp x4, x5, [sp, #32]; ldp x2, x3, [sp, #16]; ldp x0, x1, [sp], #64",
            "br x16",
            route = sym $route,
        )
    };
}

/// Defines C functions of up to six arguments that know their [`Caller`].
///
/// Each has the contract of the libibverbs function that it stands for: pointers other than
/// handles are valid. Its body is one `unsafe` context that relies on that.
macro_rules! entries {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // Cancelling a thread that waits for an event unwinds through this.
            #[allow(unsafe_op_in_unsafe_fn)]
            unsafe extern "C-unwind" fn body($($argument: $type),*) $(-> $result)? $body

            extern "C" fn route(
                frame: &$crate::caller::Frame,
                frame_pointer: *const usize,
            ) -> *const () {
                frame.note(frame_pointer);
                body as *const ()
            }
            $crate::caller::detour!(route)
        }
    )*};
}

pub(crate) use {detour, entries};
