//! One set of cases for every backend: the evidence that the simulator tells the truth.
//!
//! A [`Case`] makes raw calls and compares the answers with the rules of `docs/device-rules.md`.
//! Where device families differ, it states each family's answer. It goes on after a wrong answer,
//! so one run on an unfamiliar device shows every difference. `gdrkit conform` runs them all.
//!
//! ```
//! use gdrkit::conformance::{Conduct, Setup, Verdict, cases};
//!
//! fn failures<B: gdrkit::Backend>(backend: &B) -> Vec<&'static str> {
//!     let harmless = cases::<B>().into_iter().filter(|case| case.conduct != Conduct::Fatal);
//!     let failed = harmless.filter(|case| case.run(backend, &Setup::default()).verdict == Verdict::Failed);
//!     failed.map(|case| case.name).collect()
//! }
//! ```

/// Declares a file's `cases()`. A case is named after its function.
macro_rules! cases {
    ($needs:ident: $($conduct:ident [$($rule:ident)+] $function:ident;)*) => {
        pub(in crate::conformance) fn cases<B: crate::Backend>() -> Vec<crate::conformance::Case<B>> {
            vec![$(crate::conformance::Case {
                name: stringify!($function),
                rules: &[$(stringify!($rule)),+],
                needs: crate::conformance::Needs::$needs,
                conduct: crate::conformance::Conduct::$conduct,
                body: $function,
            }),*]
        }
    };
}

mod gdr;
mod gpu;
mod host;
mod rig;
mod verbs;

use serde::{Deserialize, Serialize};

use crate::nic::{Nic, NicSettings};
use crate::{Backend, Host, Verbs};
pub use gpu::serve_partner;
use rig::{Check, Rig};

/// Every case: those of the host, then the NIC's, the GPU's, and those of both together.
pub fn cases<B: Backend>() -> Vec<Case<B>> {
    let groups = [host::cases(), verbs::cases(), gpu::cases(), gdr::cases()];
    groups.into_iter().flatten().collect()
}

/// One experiment.
pub struct Case<B: Backend> {
    /// What it shows, as an identifier.
    pub name: &'static str,
    /// The rules that it checks, such as `V31`.
    pub rules: &'static [&'static str],
    /// The devices without which it is skipped.
    pub needs: Needs,
    /// Whether it breaks a rule on purpose.
    pub conduct: Conduct,
    body: fn(&Rig<'_, B>) -> Check,
}

/// The devices that a case uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Needs {
    /// None.
    Host,
    /// A NIC with an active port. Both ends of a connection use that port.
    Nic,
    /// A GPU.
    Gpu,
    /// A NIC that reaches a GPU's memory.
    Gdr,
}

/// How a case treats the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Conduct {
    /// It is a correct program, of which the simulator's checker must have nothing to say.
    Legal,
    /// It makes mistakes, to see how the device answers.
    Mistaken,
    /// Its mistake leaves the process unable to use the GPU (S10).
    Fatal,
}

/// Has another process of this machine call [`serve_partner`] on the bytes, and returns its answer.
pub type Partner<'a> = &'a dyn Fn(&[u8]) -> Result<(), String>;

/// Which devices the cases use.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    /// The NIC. Without a name it is the GPU's nearest, or else the first that opens.
    pub nic: Option<&'a str>,
    /// How it is addressed.
    pub settings: NicSettings,
    /// The GPU's index.
    pub gpu: usize,
    /// Without one, the cases that need a second process are skipped.
    pub partner: Option<Partner<'a>>,
}

impl Setup<'_> {
    /// Opens the NIC that the cases use.
    ///
    /// # Errors
    /// Why there is none.
    pub fn open_nic<B: Backend>(&self, backend: &B) -> Result<Nic<B>, String> {
        let listed = backend.verbs().device_names();
        let listed =
            listed.map_err(|error| format!("no NIC: {}: {}", error.call(), error.cause()))?;
        let nearest = || {
            let topology = backend.host().topology().ok()?;
            let nearest = (*topology.match_nics(|_| true).get(self.gpu)?)?;
            Some(topology.nics()[nearest].name.clone()).filter(|name| listed.contains(name))
        };
        let names = match self.nic {
            Some(name) => vec![name.to_owned()],
            None => nearest().into_iter().chain(listed.to_vec()).collect(),
        };
        let mut reason = "no NIC: libibverbs lists none".to_owned();
        for name in names {
            match Nic::open(backend, &name, &self.settings) {
                Ok(nic) => return Ok(nic),
                Err(error) => reason = error.to_string(),
            }
        }
        Err(reason)
    }
}

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Every answer was the rule's.
    Passed,
    /// One was not, or a call that had to work failed.
    Failed,
    /// This machine cannot run it.
    Skipped,
}

/// What a case found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// How it ended.
    pub verdict: Verdict,
    /// Each wrong answer, or why it was skipped.
    pub reasons: Vec<String>,
    /// What the device did where the rules leave it a choice.
    pub notes: Vec<String>,
}

impl Outcome {
    /// A failure that the case itself could not report, such as a crash.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, reasons: vec![reason.into()], notes: Vec::new() }
    }
}

impl<B: Backend> Case<B> {
    /// Runs it, and frees all that it made.
    pub fn run(&self, backend: &B, setup: &Setup<'_>) -> Outcome {
        let mut rig = Rig::new(backend, setup);
        let ended = rig.provide(self.needs).and_then(|()| (self.body)(&rig));
        rig.finish(ended)
    }
}
