//! What `torchrun`, `mpirun` and `srun` tell a process through its environment.
//!
//! Launchers nest, and the inner one inherits the outer one's variables. So every value comes from
//! one family: the first that is present, from the innermost kind outwards.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use super::settings::given;
use super::{JobError, Rendezvous, Settings};
use crate::Host;
use crate::digest::digest;

/// Below the kernel's ephemeral ports, and below 29400 and 29500, which PyTorch uses.
const PORTS: Range<u64> = 20_000..29_000;

/// Who told this process its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Launcher {
    /// Nobody: it runs alone.
    #[strum(to_string = "no launcher")]
    None,
    /// [`Settings`], or `GDRKIT_RANK` and `GDRKIT_RANKS`.
    #[strum(to_string = "explicit settings")]
    Explicit,
    /// PyTorch's `torchrun`.
    #[strum(to_string = "torchrun")]
    Torchrun,
    /// Open MPI's `mpirun`.
    #[strum(to_string = "Open MPI")]
    OpenMpi,
    /// Hydra, the `mpirun` of MPICH and Intel MPI.
    #[strum(to_string = "Hydra")]
    Hydra,
    /// Slurm's `srun`.
    #[strum(to_string = "Slurm")]
    Slurm,
}

/// One launcher's account of the job.
#[derive(Debug)]
pub(super) struct Launch {
    pub launcher: Launcher,
    pub rank: usize,
    pub ranks: usize,
    pub one_machine: bool,
    /// The machine of rank 0, if the launcher names it.
    root_host: Option<String>,
    /// The same text on every rank of this run, and on no other run.
    pub run_name: String,
}

impl Launch {
    pub fn detect(host: &impl Host, settings: &Settings) -> Result<Self, JobError> {
        if let Some(launch) = explicit(host, settings)? {
            return Ok(launch);
        }
        for family in [torchrun, open_mpi, hydra, slurm] {
            if let Some(launch) = family(host)? {
                return Ok(launch);
            }
        }
        if given(host, &settings.rendezvous, "GDRKIT_RENDEZVOUS")?.is_some() {
            return Err(JobError::Settings(
                "a rendezvous is given, but no launcher is: give the rank and the number of ranks"
                    .into(),
            ));
        }
        Ok(Self::new(Launcher::None, 0, 1))
    }

    fn new(launcher: Launcher, rank: usize, ranks: usize) -> Self {
        Self {
            launcher,
            rank,
            ranks,
            one_machine: ranks == 1,
            root_host: None,
            run_name: String::new(),
        }
    }

    /// Where the ranks meet when the user does not say. Each run has a port of its own.
    pub fn rendezvous(&self, port: Option<u16>) -> Result<Rendezvous, JobError> {
        let loopback = self.one_machine.then(|| "127.0.0.1".to_owned());
        let host = loopback.or(self.root_host.clone()).ok_or_else(|| {
            JobError::Settings(format!(
                "{} ranks (from {}) need a place to meet: give a rendezvous (GDRKIT_RENDEZVOUS), \
                 either HOST:PORT on rank 0's machine or a file that all ranks can see",
                self.ranks, self.launcher
            ))
        })?;
        let derived = PORTS.start + digest(&self.run_name) % (PORTS.end - PORTS.start);
        let port = port.unwrap_or(derived as u16);
        Ok(Rendezvous::Address { host, port })
    }
}

fn explicit(host: &impl Host, settings: &Settings) -> Result<Option<Launch>, JobError> {
    let rank = given(host, &settings.rank, "GDRKIT_RANK")?;
    match (rank, given(host, &settings.ranks, "GDRKIT_RANKS")?) {
        (Some(rank), Some(ranks)) => Ok(Some(Launch::new(Launcher::Explicit, rank, ranks))),
        (None, None) => Ok(None),
        _ => Err(JobError::Settings(
            "give both the rank and the number of ranks (GDRKIT_RANK, GDRKIT_RANKS), or neither"
                .into(),
        )),
    }
}

/// The launch that three variables describe, if the first two are set.
fn family(
    host: &impl Host,
    launcher: Launcher,
    [rank, ranks, local_ranks]: [&str; 3],
) -> Result<Option<Launch>, JobError> {
    if host.env(rank).is_none() || host.env(ranks).is_none() {
        return Ok(None);
    }
    let Some((rank, ranks)) = variable(host, rank)?.zip(variable(host, ranks)?) else {
        return Ok(None);
    };
    Ok(Some(Launch {
        one_machine: variable(host, local_ranks)? == Some(ranks),
        ..Launch::new(launcher, rank, ranks)
    }))
}

fn torchrun(host: &impl Host) -> Result<Option<Launch>, JobError> {
    // `RANK` and `WORLD_SIZE` are common words, which other programs set too.
    let Some(root_host) = variable(host, "MASTER_ADDR")? else {
        return Ok(None);
    };
    let names = ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"];
    let run = ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];
    Ok(family(host, Launcher::Torchrun, names)?.map(|launch| Launch {
        root_host: Some(root_host),
        run_name: joined(host, &run),
        ..launch
    }))
}

fn open_mpi(host: &impl Host) -> Result<Option<Launch>, JobError> {
    let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
    // The second is a random key that Open MPI 4 draws for each run.
    let run = ["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"];
    Ok(family(host, Launcher::OpenMpi, names)?
        .map(|launch| Launch { run_name: joined(host, &run), ..launch }))
}

fn hydra(host: &impl Host) -> Result<Option<Launch>, JobError> {
    // Slurm's PMI-2 plug-in sets `PMI_RANK` and `PMI_SIZE` too, but not Hydra's own variables.
    if host.env("MPI_LOCALNRANKS").is_none() {
        if host.env("SLURM_STEP_NUM_TASKS").is_some() {
            return Ok(None);
        }
    } else if host.env("PMI_ID").is_some() && host.env("PMI_SIZE").is_none() {
        return Err(JobError::Settings(
            "Hydra does not give the number of ranks under -pmi-port: start without it".into(),
        ));
    }
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"];
    Ok(family(host, Launcher::Hydra, names)?.map(|mut launch| {
        if launch.one_machine {
            launch.run_name = hydra_proxy(host).unwrap_or_default();
        }
        launch
    }))
}

/// Hydra has no variable that names a run, but the ranks of a machine descend from one proxy.
fn hydra_proxy(host: &impl Host) -> Option<String> {
    let mut process = "self".to_owned();
    loop {
        let path = format!("/proc/{process}/stat");
        let stat = String::from_utf8(host.read_file(Path::new(&path)).ok()??).ok()?;
        let (id_and_name, fields) = stat.rsplit_once(')')?;
        if id_and_name.contains("pmi_proxy") {
            return Some(id_and_name.to_owned());
        }
        process = fields.split_whitespace().nth(1)?.to_owned();
    }
}

fn slurm(host: &impl Host) -> Result<Option<Launch>, JobError> {
    // A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but no peers: only a step has.
    let Some(ranks) = variable(host, "SLURM_STEP_NUM_TASKS")? else {
        return Ok(None);
    };
    let run = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"];
    let hosts = host.env("SLURM_STEP_NODELIST");
    let one_machine = variable(host, "SLURM_STEP_NUM_NODES")? == Some(1);
    Ok(variable(host, "SLURM_PROCID")?.map(|rank| Launch {
        one_machine,
        root_host: hosts.as_deref().map(first_host),
        run_name: joined(host, &run),
        ..Launch::new(Launcher::Slurm, rank, ranks)
    }))
}

/// The first name in a list such as `rack[2-3]-node[07,10-12],login`.
fn first_host(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list.trim();
    while let Some((before, ranges)) = rest.split_once('[').filter(|(a, _)| !a.contains(',')) {
        let (ranges, after) = ranges.split_once(']').unwrap_or((ranges, ""));
        name.push_str(before);
        name.extend(ranges.split([',', '-']).next());
        rest = after;
    }
    name.extend(rest.split(',').next());
    name
}

fn joined(host: &impl Host, names: &[&str]) -> String {
    let values: Vec<String> = names.iter().filter_map(|name| host.env(name)).collect();
    values.join("/")
}

/// A variable's value. One that is set but empty counts as not set.
pub(super) fn variable<T: FromStr<Err: fmt::Display>>(
    host: &impl Host,
    name: &str,
) -> Result<Option<T>, JobError> {
    let text = host.env(name).filter(|text| !text.trim().is_empty());
    let parse = |text: String| {
        let wrong = |error| JobError::Settings(format!("{name} is `{text}`: {error}"));
        text.trim().parse().map_err(wrong)
    };
    text.map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::backend::host::MockHost;

    const TORCHRUN: &str =
        "RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 \
        OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=77";
    const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALNRANKS=3";
    const SLURM: &str = "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NUM_NODES=2 \
        SLURM_STEP_NODELIST=gpu[09-10] SLURM_JOB_ID=4 SLURM_STEP_ID=0";

    fn detect(environments: &[&str]) -> Result<Launch, JobError> {
        let environment = environments.join(" ");
        let mut host = MockHost::new();
        host.expect_env().returning(move |name| {
            let mut pairs = environment.split(' ').filter_map(|p| p.split_once('='));
            pairs.rfind(|pair| pair.0 == name).map(|p| p.1.to_owned())
        });
        host.expect_read_file().returning(|path| {
            Ok(match path.to_str() {
                Some("/proc/self/stat") => Some(b"9 (a (b) c) R 8 1".to_vec()),
                Some("/proc/8/stat") => Some(b"8 (hydra_pmi_proxy) S 7 1".to_vec()),
                _ => None,
            })
        });
        Launch::detect(&host, &Settings::default())
    }

    #[rstest]
    #[case(&[SLURM, HYDRA, OPEN_MPI, TORCHRUN], Launcher::Torchrun, 5, 8, "head")]
    #[case(&[SLURM, HYDRA, OPEN_MPI], Launcher::OpenMpi, 2, 4, "127.0.0.1")]
    #[case(&[SLURM, HYDRA], Launcher::Hydra, 1, 3, "127.0.0.1")]
    #[case(&[SLURM, "PMI_RANK=6 PMI_SIZE=7"], Launcher::Slurm, 6, 7, "gpu09")]
    #[case(&[SLURM, "RANK=first WORLD_SIZE=big"], Launcher::Slurm, 6, 7, "gpu09")]
    fn the_innermost_launcher_gives_every_value(
        #[case] environments: &[&str],
        #[case] launcher: Launcher,
        #[case] rank: usize,
        #[case] ranks: usize,
        #[case] root: &str,
    ) {
        let launch = detect(environments).unwrap();
        assert_eq!((launch.launcher, launch.rank, launch.ranks), (launcher, rank, ranks));
        assert!(!launch.run_name.is_empty());
        let rendezvous = launch.rendezvous(Some(7)).unwrap();
        assert_eq!(rendezvous.to_string(), format!("{root}:7"));
    }

    #[rstest]
    #[case(&[TORCHRUN, "GDRKIT_RANK=0 GDRKIT_RANKS=2"], Launcher::Explicit, 2)]
    #[case(&["SLURM_PROCID=0 SLURM_NTASKS=4"], Launcher::None, 1)]
    fn settings_win_and_a_batch_script_is_alone(
        #[case] environments: &[&str],
        #[case] launcher: Launcher,
        #[case] ranks: usize,
    ) {
        let launch = detect(environments).unwrap();
        assert_eq!((launch.launcher, launch.ranks), (launcher, ranks));
    }

    #[test]
    fn each_run_has_its_own_port() {
        let rendezvous = |step| detect(&[SLURM, step]).unwrap().rendezvous(None).unwrap();
        assert_eq!(rendezvous("SLURM_PROCID=0"), rendezvous("SLURM_PROCID=1"));
        assert_ne!(rendezvous("SLURM_STEP_ID=0"), rendezvous("SLURM_STEP_ID=1"));
    }

    #[rstest]
    #[case(&[TORCHRUN, "RANK=-1"], "RANK is `-1`")]
    #[case(&["GDRKIT_RANK=1"], "both")]
    #[case(&["GDRKIT_RENDEZVOUS=head:1"], "no launcher")]
    #[case(&["PMI_ID=1 MPI_LOCALNRANKS=2"], "-pmi-port")]
    #[case(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], "need a place to meet")]
    fn what_is_missing_is_named(#[case] environments: &[&str], #[case] cause: &str) {
        let outcome = detect(environments).and_then(|launch| launch.rendezvous(None));
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[rstest]
    #[case("alone", "alone")]
    #[case("a,b[1-2]", "a")]
    #[case("node[010-020,7],login", "node010")]
    #[case("rack[2-3]-node[07,10-12]x,login", "rack2-node07x")]
    fn slurm_lists_start_with_rank_0(#[case] list: &str, #[case] first: &str) {
        assert_eq!(first_host(list), first);
    }
}
