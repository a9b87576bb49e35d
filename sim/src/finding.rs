//! What the simulator reports, as values and as text.

use std::fmt;
use std::panic::Location;

/// A file and line in the program under test.
pub type Site = &'static Location<'static>;

/// Whether a finding fails the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// It is printed, and the run passes.
    Warning,
    /// The run fails.
    Error,
}

macro_rules! kinds {
    ($($(#[doc = $doc:literal])+ $name:ident: $severity:ident, $help:literal;)*) => {
        /// What a finding is about. `docs/findings.md` has an entry for each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
        #[non_exhaustive]
        pub enum FindingKind {
            $($(#[doc = $doc])+ $name,)*
        }

        impl FindingKind {
            /// The usual severity.
            pub fn severity(self) -> Severity {
                match self {
                    $(Self::$name => Severity::$severity,)*
                }
            }

            /// The usual fix.
            pub fn help(self) -> &'static str {
                match self {
                    $(Self::$name => $help,)*
                }
            }
        }
    };
}

kinds! {
    /// Two accesses overlap, one writes, and nothing orders them (S1, V22, V24, V25, G8).
    DataRace: Error, "make the later access wait for the earlier one";
    /// A buffer is touched between the post of a request and the poll of its completion (V11).
    BufferInFlight: Error, "poll the request's completion, or a later one of its send queue, before using the buffer";
    /// A request depends on an earlier read of its queue pair (V26).
    MissingFence: Error, "set SendFlags::FENCE on the later request, or poll the read's completion first";
    /// A NIC's access relies on a plain copy or memset having finished (G6).
    MissingSyncMemops: Error, "call set_sync_memops on the allocation, or synchronise the default stream first";
    /// GPU work that was already enqueued uses a NIC's write without a flush (G10 to G13).
    UnflushedGdrWrite: Error, "flush between the completion and the release of the work, or launch the work after the completion";
    /// Only the sender's completion orders a write before its use at the target (V27).
    RemoteVisibility: Warning, "signal the target on the queue pair that carried the data";
    /// Bytes are used that nothing has written (M1).
    UninitializedRead: Warning, "write the buffer before reading it";
    /// The destination of a failed request is used (V33).
    UndefinedRead: Error, "check the completion's status, and rewrite the buffer before reading it";
    /// The output of a kernel without a model is read or compared.
    UnknownContents: Error, "give the kernel a model of its output, with UserKernel::computes or like";
    /// Memory is used through a pointer whose allocation was freed (M2, M4).
    UseAfterFree: Error, "free the memory only after its last use has finished";
    /// A block is used after its allocator ended it.
    UseAfterScope: Error, "keep the block until its last use has finished, or copy it to longer-lived memory";
    /// Pool memory is used before its stream has reached the allocation (M4).
    UseBeforeAlloc: Error, "wait for an event recorded after the allocation";
    /// Memory is freed, or a block ended, before an access to it is known to have finished (S11).
    FreeInUse: Error, "wait for the access to finish before freeing";
    /// An access leaves its allocation or block (M3).
    OutOfBounds: Error, "check the offset and the length against the size that was requested";
    /// GPU work touches memory that its GPU cannot reach (M5, S10).
    IllegalAddress: Error, "pin host memory, set access on virtual memory, and enable peer access";
    /// The CPU touches GPU memory (M8).
    HostAccessToDevice: Error, "copy the bytes to host memory with Gpu::download or copy";
    /// An inline request names GPU memory (V12).
    InlineFromDevice: Error, "post GPU memory without SendFlags::INLINE";
    /// Memory is freed while a NIC has it registered (G7, M7).
    FreedWhileRegistered: Error, "deregister before freeing";
    /// A region is used after its memory was freed (G5).
    StaleRegistration: Error, "compare buffer ids on each hit of the registration cache, or drop its entry on free";
    /// A region is deregistered under a request (V40).
    DeregisteredInFlight: Error, "poll the request's completion, or drop its queue pair, before deregistering";
    /// A request carries the key of a deregistered region (V40).
    StaleKey: Error, "have every user of the key confirm that it is done before deregistering";
    /// A completion queue must hold more than was asked of it (V35).
    CqOverrun: Error, "size the queue for every request that can be outstanding on it, failed ones included";
    /// A send queue is full of unsignaled requests (V10).
    UnsignaledOverflow: Error, "signal at least one request in each queue depth, and poll it";
    /// A scatter/gather entry has length 0 (V14).
    EmptyEntry: Error, "post an empty list of entries";
    /// An atomic's local buffer is not 8 bytes long (V20).
    AtomicSize: Error, "give an atomic one entry of exactly 8 bytes";
    /// The two ends disagree on a first sequence number (V4).
    PsnMismatch: Error, "set each side's recv_psn to the other's send_psn";
    /// The two ends disagree on the path MTU (V5).
    MtuMismatch: Error, "use the smaller of the two ports' MTUs on both sides";
    /// More reads are in flight than the target allows (V19).
    RdAtomicMismatch: Error, "keep max_rd_atomic at or below the peer's max_dest_rd_atomic";
    /// Explains a failed completion that the program caused (V15, V29, V31).
    FailedRequest: Warning, "the queue pair is now in the error state; correct the request and reconnect";
    /// An object is destroyed before its children (V41).
    ResourceBusy: Error, "destroy queue pairs, then regions and completion queues, then the domain; or just drop the handles";
    /// A completion queue is destroyed with unacknowledged events (V41).
    UnackedEvents: Error, "acknowledge each event with ack_cq_events";
    /// A thread sleeps on a completion channel that will not wake it (V36).
    LostWakeup: Error, "wait, acknowledge, arm, then poll until the queue is empty";
    /// A stream waits for an event that was never recorded (S4).
    WaitOnUnrecordedEvent: Warning, "record the event before enqueueing the wait";
    /// Two streams are ordered only through a word in memory (S13).
    HiddenStreamDependency: Warning, "add an event between the streams, which CUDA's scheduler can see";
    /// A host function calls CUDA (S9).
    CudaCallInHostFn: Error, "hand the work to another thread";
    /// Memory or a verbs object is alive when the run ends.
    Leak: Error, "free or drop it before the rank returns";
    /// Every thread waits, and nothing is left to happen.
    Deadlock: Error, "give each wait a deadline, and check that what it waits for can still come";
    /// A process made more backend calls than the limit.
    StepLimit: Error, "end the loop, or raise the limit with Sim::step_limit";
    /// A thread panicked.
    Panic: Error, "";
}

/// A step of the story that a finding tells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// Who did what.
    pub label: String,
    /// Where; absent when a handle was dropped.
    pub site: Option<Site>,
}

/// One mistake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// Whether it fails the run.
    pub severity: Severity,
    /// What happened.
    pub summary: String,
    /// The accesses and calls involved.
    pub evidence: Vec<Evidence>,
    /// The ordering that would have made it legal.
    pub missing: Option<String>,
}

impl Finding {
    pub(crate) fn new(kind: FindingKind, summary: impl Into<String>) -> Self {
        Self {
            kind,
            severity: kind.severity(),
            summary: summary.into(),
            evidence: Vec::new(),
            missing: None,
        }
    }

    pub(crate) fn with(mut self, label: impl Into<String>, site: Option<Site>) -> Self {
        let label = label.into();
        self.evidence.push(Evidence { label, site });
        self
    }

    pub(crate) fn missing(mut self, edge: impl Into<String>) -> Self {
        self.missing = Some(edge.into());
        self
    }

    /// Whether both are the same mistake, made again.
    pub(crate) fn repeats(&self, other: &Self) -> bool {
        let sites =
            |finding: &Self| finding.evidence.iter().map(|step| step.site).collect::<Vec<_>>();
        (self.kind, self.severity) == (other.kind, other.severity) && sites(self) == sites(other)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}[{}]: {}", self.severity, self.kind, self.summary)?;
        for Evidence { label, site } in &self.evidence {
            match site {
                Some(site) => writeln!(f, "  --> {site}\n      {label}")?,
                None => writeln!(f, "   -  {label}")?,
            }
        }
        if let Some(edge) = &self.missing {
            writeln!(f, "   = missing: {edge}")?;
        }
        match self.kind.help() {
            "" => Ok(()),
            help => writeln!(f, "   = help: {help}"),
        }
    }
}
