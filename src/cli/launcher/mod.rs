//! Finds this process's place among several: from a launcher's variables, or by starting one process for each GPU.

mod watchdog;

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::parent_id;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::backend::cuda::nccl::{ADDRESS_VARIABLE, Communicator, Nccl, visible_gpus};
use crate::backend::{Backend, Collective, Device, DeviceChoice, Rank};
use crate::messages::{Usage, usage};
use watchdog::Watchdog;

/// The rank, the number of ranks and the rank within the machine, as torchrun, Open MPI, MPICH and srun set them. A
/// launcher may run within a later one. Only srun sets the count of a step: a batch script itself is no rank.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
/// Tells a process that rank 0 has started which GPU is its own.
const GPU_VARIABLE: &str = "D2HU_RANK_GPU";
const TIMEOUT_VARIABLE: &str = "D2HU_RANK_TIMEOUT";
const TIMEOUT_SECONDS: usize = 60;
/// torchrun's.
const MASTER_PORT: usize = 29_500;
/// How long rank 0 waits at the end for the processes that it started.
const EXIT_TIME: Duration = Duration::from_secs(10);

/// Where a process stands among the ranks.
#[derive(Debug, PartialEq)]
pub struct Place {
    rank: Rank,
    /// The GPU's number.
    pub gpu: usize,
    /// Where rank 0 listens.
    address: String,
    /// The GPUs of the ranks that this one is to start.
    to_start: Vec<usize>,
}

/// Reads an environment.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn own_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(variables: Variables, name: &str) -> Result<Option<usize>> {
    let parse = |text: String| text.parse().map_err(|_| Usage(format!("{name} is {text:?}, and must be a number")));
    Ok(variables(name).map(parse).transpose()?)
}

impl Place {
    /// `None` for a process that trains alone. `stored` is the device of a run that is resumed.
    pub fn find(
        given: Option<DeviceChoice>,
        stored: Option<DeviceChoice>,
        address: Option<String>,
    ) -> Result<Option<Self>> {
        if let Some(place) = Self::launched(&own_variable, given.unwrap_or_default(), address.clone(), visible_gpus)? {
            return Ok(Some(place));
        }
        let gpus: Vec<usize> = match given.or(stored).unwrap_or_default() {
            DeviceChoice::Several(gpus) => gpus.iter().collect(),
            _ if address.is_none() => return Ok(None),
            DeviceChoice::Cuda(gpu) => vec![gpu],
            DeviceChoice::Auto => vec![0],
            DeviceChoice::Cpu => return Err(Usage("--rendezvous is for GPUs".into()).into()),
        };
        let free_port = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr().map(|free| free.to_string());
        let address = address.map_or_else(free_port, Ok).context("cannot find a free port for the GPUs to meet at")?;
        Ok(Some(Self { rank: Rank { index: 0, count: gpus.len() }, gpu: gpus[0], address, to_start: gpus[1..].into() }))
    }

    /// The place that a launcher has given this process, if it is one of several and knows where they meet.
    fn launched(
        variables: Variables,
        device: DeviceChoice,
        address: Option<String>,
        visible_gpus: fn() -> usize,
    ) -> Result<Option<Self>> {
        let mut launchers =
            LAUNCHERS.into_iter().filter(|names| names[..2].iter().all(|name| variables(name).is_some()));
        let Some([index_name, count_name, _]) = launchers.clone().next() else { return Ok(None) };
        let (index, count) = (number(variables, index_name)?.unwrap_or(0), number(variables, count_name)?.unwrap_or(0));
        usage(index < count, format!("{index_name} is {index}, and must be less than {count_name}, which is {count}"))?;
        if count == 1 {
            return Ok(None);
        }
        // torchrun's own store listens on MASTER_PORT itself.
        let port = number(variables, "MASTER_PORT")?.unwrap_or(MASTER_PORT).saturating_add(1);
        let master =
            |host: String| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let Some(address) = address.or(variables(ADDRESS_VARIABLE)).or(variables("MASTER_ADDR").map(master)) else {
            log::info!(
                "this is task {index} of {count}, and trains alone; with --rendezvous HOST:PORT, all train one model"
            );
            return Ok(None);
        };
        // srun sets MPICH's first two variables, but its own third.
        let local = launchers.find_map(|[.., local]| number(variables, local).transpose()).transpose()?.unwrap_or(0);
        let gpu = match (number(variables, GPU_VARIABLE)?, device) {
            (Some(gpu), _) | (_, DeviceChoice::Cuda(gpu @ 1..)) => gpu,
            (_, DeviceChoice::Several(gpus)) => gpus.iter().nth(local).ok_or_else(|| {
                Usage(format!("--device {device} names fewer GPUs than this machine has ranks; leave it out"))
            })?,
            (_, DeviceChoice::Cpu) => {
                return Err(Usage(format!("{count} ranks need GPUs; on the CPU, start one process")).into());
            }
            // A scheduler may show each task its own GPU alone.
            _ if visible_gpus() == 1 => 0,
            _ => local,
        };
        Ok(Some(Self { rank: Rank { index, count }, gpu, address, to_start: Vec::new() }))
    }

    /// Starts the ranks that are this one's to start, and waits for all. From here on, a lost rank ends the process.
    pub fn join(&self) -> Result<(Arc<dyn Collective>, Children)> {
        let Self { rank, gpu, address, .. } = self;
        let has_port = address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0));
        usage(has_port, format!("the ranks cannot meet at {address:?}; give --rendezvous HOST:PORT"))?;
        let limit = number(&own_variable, TIMEOUT_VARIABLE)?.unwrap_or(TIMEOUT_SECONDS);
        usage(limit > 0, format!("{TIMEOUT_VARIABLE} must be 1 second or more"))?;
        let (_device, nccl) = (Device::open(DeviceChoice::Cuda(*gpu))?, Nccl::load()?);
        let (release, children) = (nccl.release()?, self.start_children()?);
        let joined = Arc::new(OnceLock::new());
        let watchdog = self.watch(Duration::from_secs(limit as u64), children.0.clone(), joined.clone());
        let communicator = nccl.join(address, *rank, *gpu).with_context(|| {
            format!("rank {} cannot join the others at {address}, through NCCL {release}", rank.index)
        })?;
        let communicator = joined.get_or_init(|| Arc::new(communicator)).clone();
        watchdog.feed();
        Ok((Arc::new(Watched(communicator, watchdog)), children))
    }

    /// Runs this program again for each further GPU.
    fn start_children(&self) -> Result<Children> {
        let children = Children::default();
        // The wheel's command runs in an interpreter, which finds its environment by the path that it was called by.
        let program = env::args_os().next().filter(|_| cfg!(feature = "python"));
        let program = program.map_or_else(env::current_exe, |own| Ok(own.into()))?;
        for (position, &gpu) in self.to_start.iter().enumerate() {
            let (mut command, index) = (Command::new(&program), position + 1);
            command.args(env::args_os().skip(1)).stdin(Stdio::null()).env(ADDRESS_VARIABLE, &self.address);
            let values = [(LAUNCHERS[0][0], index), (LAUNCHERS[0][1], self.rank.count), (GPU_VARIABLE, gpu)];
            command.envs(values.map(|(name, value)| (name, value.to_string())));
            // NCCL lets two ranks share a card only if it takes them to be on two machines.
            if gpu == self.gpu || self.to_start[..position].contains(&gpu) {
                command.env("NCCL_HOSTID", format!("d2hu-rank-{index}"));
            }
            let child = command.spawn().with_context(|| format!("cannot start a process for cuda:{gpu}"))?;
            children.0.each(|started| started.push(child));
        }
        Ok(children)
    }

    fn watch(&self, limit: Duration, children: Started, joined: Arc<OnceLock<Arc<Communicator>>>) -> Watchdog {
        let (index, address, (watched, communicator)) =
            (self.rank.index, self.address.clone(), (children.clone(), joined.clone()));
        let parent = own_variable(GPU_VARIABLE).map(|_| parent_id());
        let orphaned = move || parent.filter(|&parent| parent != parent_id()).map(|_| "rank 0 has ended".to_owned());
        let probe =
            move || watched.failure().or_else(orphaned).or_else(|| Some(communicator.get()?.failure()?.to_string()));
        Watchdog::start(limit, probe, move |cause| {
            match joined.get() {
                Some(_) => {
                    log::error!("rank {index} has lost another rank: {cause}. --resume continues from the last save")
                }
                None => log::error!(
                    "rank {index} cannot join the others at {address}: {cause}. \
                     Check that all have started and can reach that address; NCCL_DEBUG=INFO says more"
                ),
            }
            children.kill();
            // The usual exit would run CUDA's clean-up, which waits for the kernel that waits for the lost rank.
            signal_hook::low_level::exit(1)
        })
    }
}

/// A communicator that feeds its watchdog whenever all ranks have answered.
struct Watched(Arc<Communicator>, Watchdog);

impl Collective for Watched {
    fn rank(&self) -> Rank {
        self.0.rank()
    }

    fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.0.sum(values).map(|()| self.1.feed())
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.0.broadcast(bytes).map(|()| self.1.feed())
    }

    fn backend(self: Arc<Self>, device: &Device) -> Result<Box<dyn Backend>> {
        self.0.clone().backend(device)
    }

    fn close(&self) {
        self.0.close();
    }
}

/// The processes of the ranks from 1 on.
#[derive(Clone, Default)]
struct Started(Arc<Mutex<Vec<Child>>>);

impl Started {
    fn each<R>(&self, f: impl FnOnce(&mut Vec<Child>) -> R) -> R {
        f(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn failure(&self) -> Option<String> {
        let failed = |(child, rank): (&mut Child, usize)| {
            let status = child.try_wait().ok()?.filter(|status| !status.success())?;
            Some(format!("rank {rank} ended with {status}"))
        };
        self.each(|children| children.iter_mut().zip(1..).find_map(failed))
    }

    fn kill(&self) {
        self.each(|children| children.iter_mut().for_each(|child| drop(child.kill())));
    }
}

/// Sees to it that no process which rank 0 started outlives it.
#[derive(Default)]
pub struct Children(Started);

impl Drop for Children {
    fn drop(&mut self) {
        let (since, runs) = (Instant::now(), |child: &mut Child| matches!(child.try_wait(), Ok(None)));
        while since.elapsed() < EXIT_TIME && self.0.each(|children| children.iter_mut().any(runs)) {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.0.kill();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As `RANK/COUNT on GPU at ADDRESS`.
    fn place(variables: &str, device: &str, visible_gpus: fn() -> usize) -> String {
        let get =
            |name: &str| Some(variables.split(' ').find_map(|pair| pair.strip_prefix(&format!("{name}=")))?.into());
        match Place::launched(&get, device.parse().unwrap(), None, visible_gpus) {
            Ok(Some(Place { rank, gpu, address, .. })) => {
                format!("{}/{} on {gpu} at {address}", rank.index, rank.count)
            }
            Ok(None) => "alone".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_launcher_is_understood() {
        let srun = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 MASTER_ADDR=a";
        assert_eq!(place(srun, "auto", || 4), "5/8 on 1 at a:29501");
        assert_eq!(place(srun, "cuda", || 1), "5/8 on 0 at a:29501");
        assert_eq!(place(srun, "cuda:4,6", || 8), "5/8 on 6 at a:29501");
        assert_eq!(place(&format!("{srun} PMI_RANK=5 PMI_SIZE=8"), "auto", || 4), "5/8 on 1 at a:29501");
        let torchrun = format!("RANK=3 WORLD_SIZE=4 LOCAL_RANK=3 MASTER_ADDR=::1 MASTER_PORT=400 {srun}");
        assert_eq!(place(&torchrun, "auto", || 4), "3/4 on 3 at [::1]:401");
        let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 NCCL_COMM_ID=b:7";
        assert_eq!(place(mpirun, "auto", || 2), "1/2 on 1 at b:7");
    }

    #[test]
    fn what_ran_alone_under_a_launcher_still_does() {
        let batch_script = "SLURM_PROCID=0 SLURM_NTASKS=8 MASTER_ADDR=a";
        for variables in [batch_script, "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=5", "RANK=0 WORLD_SIZE=1 MASTER_ADDR=a"] {
            assert_eq!(place(variables, "cpu", || 0), "alone");
        }
    }

    #[test]
    fn wrong_variables_are_named() {
        assert!(place("RANK=2 WORLD_SIZE=2", "auto", || 2).starts_with("RANK is 2, and must be less"));
        assert!(place("RANK=0 WORLD_SIZE=two", "auto", || 2).starts_with("WORLD_SIZE is \"two\""));
        assert!(place("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "cpu", || 0).starts_with("2 ranks need GPUs"));
    }
}
