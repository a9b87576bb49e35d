//! What the user says about a job, and the plan that results once the launcher has had its say.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use super::JobError;
use super::launcher::{Launch, Launcher, variable};
use crate::Host;

/// The most ranks that a job may have.
pub const MAX_RANKS: usize = 1 << 20;
const MAX_TOKEN_BYTES: usize = 1024;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// How to join a job. What is `None` comes from the variable named, or else from the launcher.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// This process's rank (`GDRKIT_RANK`).
    pub rank: Option<usize>,
    /// How many there are (`GDRKIT_RANKS`).
    pub ranks: Option<usize>,
    /// Where rank 0 is found (`GDRKIT_RENDEZVOUS`).
    pub rendezvous: Option<Rendezvous>,
    /// The network interface to listen on, by name or address (`GDRKIT_IFACE`).
    pub interface: Option<String>,
    /// What a process must know to join (`GDRKIT_TOKEN`).
    pub token: Option<String>,
    /// How long any call waits for the others (`GDRKIT_TIMEOUT`, in seconds); 120 s by default.
    pub timeout: Option<Duration>,
}

impl Settings {
    /// The rank that this process would join as. It opens no socket.
    pub fn own_rank(&self, host: &impl Host) -> Result<usize, JobError> {
        Ok(Launch::detect(host, self)?.rank)
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("rank", &self.rank)
            .field("ranks", &self.ranks)
            .field("rendezvous", &self.rendezvous)
            .field("interface", &self.interface)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// Where the ranks find rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rendezvous {
    /// `HOST:PORT`, at which rank 0 listens.
    Address {
        /// A name or address of rank 0's machine.
        host: String,
        /// The port.
        port: u16,
    },
    /// A file that every rank can see. Rank 0 writes its address there, and removes it afterwards.
    File(PathBuf),
}

impl FromStr for Rendezvous {
    type Err = JobError;

    /// Text with a colon and no slash is `HOST:PORT`; all else is a file.
    fn from_str(text: &str) -> Result<Self, JobError> {
        let text = text.trim();
        let wrong = |what| JobError::Settings(format!("the rendezvous `{text}` {what}"));
        if text.contains("://") {
            return Err(wrong("is a URL; give HOST:PORT or a file's path"));
        }
        if text.is_empty() || text.parse::<IpAddr>().is_ok() {
            return Err(wrong("is neither HOST:PORT nor a file's path"));
        }
        let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.contains('/')) else {
            return Ok(Self::File(text.into()));
        };
        let host = host.trim_matches(['[', ']']).to_owned();
        match port.parse() {
            _ if host.is_empty() => Err(wrong("has no host before its colon")),
            Ok(port @ 1..) => Ok(Self::Address { host, port }),
            _ => Err(wrong("needs a port from 1 to 65535 after its colon")),
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Address { host, port } => write!(f, "{host}:{port}"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Settings with nothing left open.
pub(super) struct Plan {
    pub launcher: Launcher,
    pub rank: usize,
    pub ranks: usize,
    /// `None` for a rank that is alone.
    pub rendezvous: Option<Rendezvous>,
    /// Whether the launcher says that every rank is on this machine.
    pub one_machine: bool,
    pub interface: Option<String>,
    pub token: String,
    pub timeout: Duration,
}

impl Plan {
    pub fn new(host: &impl Host, settings: &Settings) -> Result<Self, JobError> {
        let wrong = |message: String| Err(JobError::Settings(message));
        let launch = Launch::detect(host, settings)?;
        let (launcher, rank, ranks) = (launch.launcher, launch.rank, launch.ranks);
        if !(1..=MAX_RANKS).contains(&ranks) {
            return wrong(format!("a job has 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        if rank >= ranks {
            return wrong(format!(
                "there is no rank {rank} among {ranks}: ranks count from 0 (from {launcher})"
            ));
        }
        let rendezvous = match given(host, &settings.rendezvous, "GDRKIT_RENDEZVOUS")? {
            _ if ranks == 1 => None,
            Some(rendezvous) => Some(rendezvous),
            None => Some(launch.rendezvous(variable(host, "GDRKIT_PORT")?)?),
        };
        let token = given(host, &settings.token, "GDRKIT_TOKEN")?.unwrap_or(launch.run_name);
        if token.len() > MAX_TOKEN_BYTES {
            return wrong(format!("a job's token has at most {MAX_TOKEN_BYTES} bytes"));
        }
        let timeout = match settings.timeout {
            Some(timeout) => timeout,
            None => variable(host, "GDRKIT_TIMEOUT")?.map_or(DEFAULT_TIMEOUT, |seconds| {
                Duration::try_from_secs_f64(seconds).unwrap_or_default()
            }),
        };
        if timeout.is_zero() {
            return wrong("a job's timeout must be a positive number of seconds".into());
        }
        Ok(Self {
            launcher,
            rank,
            ranks,
            rendezvous,
            one_machine: launch.one_machine,
            interface: given(host, &settings.interface, "GDRKIT_IFACE")?,
            token,
            timeout,
        })
    }
}

/// A setting, or else its variable.
pub(super) fn given<T: Clone + FromStr<Err: fmt::Display>>(
    host: &impl Host,
    setting: &Option<T>,
    name: &str,
) -> Result<Option<T>, JobError> {
    match setting {
        Some(_) => Ok(setting.clone()),
        None => variable(host, name),
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("node-0:29400", true)]
    #[case("[fe80::1]:80", true)]
    #[case("/shared/run:1", false)]
    #[case("meet.here", false)]
    fn a_rendezvous_reads_back_as_written(#[case] text: &str, #[case] is_address: bool) {
        let rendezvous: Rendezvous = format!(" {text}\r\n").parse().unwrap();
        assert_eq!(rendezvous.to_string(), text);
        assert_eq!(matches!(rendezvous, Rendezvous::Address { .. }), is_address);
    }

    #[rstest]
    #[case("", "neither")]
    #[case("127.0.0.1", "neither")]
    #[case(":80", "no host")]
    #[case("node:0", "port")]
    #[case("node:70000", "port")]
    #[case("tcp://node:80", "URL")]
    fn a_wrong_rendezvous_says_why(#[case] text: &str, #[case] cause: &str) {
        let error = text.parse::<Rendezvous>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
