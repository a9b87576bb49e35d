//! Runs collectives on files of host memory, so that another library's results can be held to ours.
//!
//! ```text
//! mpirun -n 4 target/release/examples/collectives_on_files INPUTS OUTPUTS LANE
//! ```
//!
//! Each rank reads its files `INPUTS/OPERATION-TYPE-REDUCTION-COUNT.RANK`, and writes the results
//! under the same names to `OUTPUTS`. The root is the last rank.

use std::error::Error;
use std::fs;
use std::path::Path;

use gdrkit::collective::{Communicator, Config};
use gdrkit::job::{Job, Settings};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::prelude::*;
use gdrkit_hw::Hardware;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [inputs, outputs, lane] = &arguments[..] else {
        return Err("usage: collectives_on_files INPUTS OUTPUTS LANE".into());
    };
    let backend = Hardware::new();
    let job = Job::join(backend.host(), &Settings::default())?;
    let mut world = Communicator::new(&backend, &job, Config::for_host().lane(lane.parse()?))?;

    let names = fs::read_dir(inputs)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| name.ends_with(&format!(".{}", job.rank())));
    names.sort();
    for name in &names {
        let input = fs::read(Path::new(inputs).join(name))?;
        let input = Buffer::from_slice(&backend, MemoryKind::Host, &input)?;
        if let Some(output) = run(&mut world, name, &input)? {
            fs::write(Path::new(outputs).join(name), output.to_vec()?)?;
        }
    }
    if job.rank() == 0 {
        let (calls, ranks, launcher) = (names.len(), job.ranks(), job.launcher());
        println!("{calls} calls among {ranks} ranks from {launcher}, over {lane}");
    }
    Ok(())
}

/// The call that `name` describes, and its result if this rank gets one.
fn run<B: Backend>(
    world: &mut Communicator<B>,
    name: &str,
    input: &Buffer<B>,
) -> Result<Option<Buffer<B>>> {
    let [operation, data_type, op, _] = name.split('-').collect::<Vec<_>>()[..] else {
        return Err(format!("{name} is not OPERATION-TYPE-REDUCTION-COUNT.RANK").into());
    };
    let (data_type, op) = (data_type.parse()?, op.parse()?);
    let (rank, ranks) = (world.rank(), world.ranks());
    let len = match operation {
        "all_gather" => input.len() * ranks as u64,
        "reduce_scatter" => input.len() / ranks as u64,
        _ => input.len(),
    };
    let mut output = Buffer::host(input.backend(), len)?;
    let (buffers, root) = ((input, &mut output), ranks - 1);
    match operation {
        "all_reduce" => world.all_reduce(buffers, data_type, op, None),
        "reduce_scatter" => world.reduce_scatter(buffers, data_type, op, None),
        "reduce" => world.reduce(buffers, data_type, op, root, None),
        "all_gather" => world.all_gather(buffers, None),
        "broadcast" => world.broadcast(buffers, root, None),
        "all_to_all" => world.all_to_all(buffers, None),
        "sendrecv" => {
            let [next, previous] = [1, ranks - 1].map(|by| (rank + by) % ranks);
            world.exchange(&[(next, input)], &mut [(previous, &mut output)], None)
        }
        _ => return Err(format!("{name}: there is no operation {operation}").into()),
    }?;
    Ok((operation != "reduce" || rank == root).then_some(output))
}
