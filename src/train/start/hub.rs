//! One file of a model on the Hugging Face hub, by the rules of the hub's own client for tokens and caches.
//!
//! `hf-hub` knows the cache's layout. Its own client is not used: it has no timeout, checks no download, and trusts
//! none of the system's certificates, so that it fails behind the proxies that hospitals and clusters have.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{Cache, Repo};
use sha2::{Digest, Sha256};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::atomic;

/// Several times the largest EfficientNet.
const MOST_BYTES: u64 = 2 << 30;

/// Whether `name` has the form `owner/model`.
pub fn is_name(name: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| valid(owner) && valid(model) && !model.ends_with(".safetensors"))
}

/// The first of these variables that is set and not blank.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| Some(env::var(name).ok()?.trim().to_owned())).find(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(&[name]).is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()))
}

/// A variable that names a path, which may start with `~`.
fn path_in(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    Some(path.strip_prefix("~").ok().zip(dirs::home_dir()).map_or_else(|| path.clone(), |(rest, home)| home.join(rest)))
}

fn home() -> Option<PathBuf> {
    let caches = || path_in(&["XDG_CACHE_HOME"]).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path_in(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_in(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| Some(stored()?.trim().to_owned()));
    token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// The path of `file` of the model `name` in the hub's usual cache, into which it is downloaded unless it is there.
pub fn fetch(name: &str, file: &str) -> Result<PathBuf> {
    let root = path_in(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
    let root = root.context("there is no folder for downloads; set HF_HOME to one")?;
    let cache = Cache::new(root.clone()).model(name.to_owned());
    if let Some(path) = cache.get(file).or_else(|| earlier_download(name, file)) {
        return Ok(path);
    }
    ensure!(!is_on("HF_HUB_OFFLINE"), "{file} of {name} is not in the cache, and HF_HUB_OFFLINE is set");

    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{name}/resolve/main/{file}", endpoint.trim_end_matches('/'));
    log::info!("downloading {url}");
    let (bytes, commit) =
        download(&url).with_context(|| format!("cannot download {url}; check the name, or give a file"))?;
    check(file, &bytes).with_context(|| format!("{url} gave something else than {file}; is a proxy in the way?"))?;

    // A mirror may name no commit.
    let commit = commit.unwrap_or("main".into());
    let (snapshot, locks) =
        (cache.pointer_path(&commit), root.join(".locks").join(Repo::model(name.into()).folder_name()));
    let store = || -> Result<()> {
        [&snapshot, &locks].into_iter().try_for_each(fs::create_dir_all)?;
        // Runs that start together would write to one partial file.
        let lock = File::create(locks.join(format!("{file}.lock")))?;
        lock.lock()?;
        atomic::write(&snapshot.join(file), &bytes)?;
        Ok(cache.create_ref(&commit)?)
    };
    store().with_context(|| format!("cannot write to {}; set HF_HUB_CACHE to another folder", root.display()))?;
    Ok(snapshot.join(file))
}

/// d2hu 0.1 kept its downloads in a folder of its own, unchecked.
fn earlier_download(name: &str, file: &str) -> Option<PathBuf> {
    let home = path_in(&["HF_HOME"]).or_else(|| Some(dirs::home_dir()?.join(".cache/huggingface")))?;
    Some(home.join("d2hu").join(name).join(file))
        .filter(|path| fs::read(path).is_ok_and(|bytes| check(file, &bytes).is_ok()))
}

/// Refuses what is not a whole file of its kind, such as a proxy's login page.
fn check(file: &str, bytes: &[u8]) -> Result<()> {
    if file.ends_with(".json") {
        serde_json::from_slice::<serde_json::Map<_, _>>(bytes)?;
    } else {
        safetensors::SafeTensors::deserialize(bytes)?;
    }
    Ok(())
}

/// The file at `url`, checked against the hub's SHA-256 where it gives one, and the commit that it belongs to.
///
/// Redirects are followed here, since the hub gives both in the reply that sends the client on to its storage.
fn download(url: &str) -> Result<(Vec<u8>, Option<String>)> {
    const MOST_REDIRECTS: usize = 10;
    let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    let wait = Some(Duration::from_secs(u32::into(seconds)));
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = Agent::config_builder().tls_config(tls).max_redirects(0);
    let agent: Agent = config.timeout_resolve(wait).timeout_connect(wait).timeout_per_read(wait).build().into();

    let hub: Uri = url.parse()?;
    let (mut place, mut commit, mut digest) = (hub.clone(), None, None);
    for _ in 0..=MOST_REDIRECTS {
        let at_hub = (place.scheme(), place.authority()) == (hub.scheme(), hub.authority());
        let mut request = agent.get(&place);
        if let Some(token) = token().filter(|_| at_hub) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let mut response = request.call()?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let hex = |name: &str, length: usize| {
            let value = header(name)?.trim_start_matches("W/").trim_matches('"').to_lowercase();
            (at_hub && value.len() == length && value.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(value)
        };
        let next = header("location").filter(|_| response.status().is_redirection());
        commit = commit.or(hex("x-repo-commit", 40));
        digest = digest.or(hex("x-linked-etag", 64)).or(hex("etag", 64).filter(|_| next.is_none()));
        if let Some(next) = next {
            place = resolved(&place, next)?;
            continue;
        }
        let bytes = response.body_mut().with_config().limit(MOST_BYTES).read_to_vec().map_err(|error| match error {
            ureq::Error::Timeout(_) => io::Error::other(format!("it timed out, as nothing came for {seconds} s")),
            other => other.into_io(),
        })?;
        let own: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(digest.is_none_or(|digest| digest == own), "what came does not have the hub's checksum; try again");
        return Ok((bytes, commit));
    }
    bail!("it redirects over {MOST_REDIRECTS} times")
}

/// Where a redirect from `place` to `location` leads.
fn resolved(place: &Uri, location: &str) -> Result<Uri> {
    let (scheme, host) = place.scheme().zip(place.authority()).context("it is no web address")?;
    let folder = place.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    let whole = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{folder}/{location}"),
    };
    Ok(whole.parse()?)
}
