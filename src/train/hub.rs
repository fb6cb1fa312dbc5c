//! One file of a model on the Hugging Face hub.
//!
//! `hf-hub` finds the cache and the token. Its own client is not used, since it trusts none of the system's
//! certificates and so fails behind the proxies that hospitals and clusters have.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use hf_hub::Cache;
use ureq::tls::{RootCerts, TlsConfig};

use crate::atomic;
use crate::messages::say;

/// Whether `name` has the form `owner/model`.
pub fn is_name(name: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| valid(owner) && valid(model) && !model.ends_with(".safetensors"))
}

/// The path of `file` of the model `name`: from the hub's usual cache, from an earlier download, or downloaded now.
pub fn fetch(name: &str, file: &str) -> Result<PathBuf> {
    let home = Cache::from_env();
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(|| home.clone(), |path| Cache::new(path.into()));
    let folder = home.path().with_file_name("d2hu").join(name);
    let path = cache.model(name.to_owned()).get(file).unwrap_or_else(|| folder.join(file));
    if path.exists() {
        return Ok(path);
    }
    let offline =
        env::var("HF_HUB_OFFLINE").is_ok_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()));
    ensure!(!offline, "{file} of {name} is not in the cache, and HF_HUB_OFFLINE is set");

    let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{name}/resolve/main/{file}", endpoint.trim_end_matches('/'));
    say(format!("downloading {url}"));
    let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    let (tls, wait) =
        (TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build(), Some(Duration::from_secs(seconds)));
    let mut request =
        ureq::get(&url).config().tls_config(tls).timeout_connect(wait).timeout_recv_response(wait).build();
    if let Some(token) = env::var("HF_TOKEN").ok().or_else(|| home.token()) {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let response = request.call().with_context(|| format!("cannot download {url}; check the name, or give a file"))?;
    fs::create_dir_all(&folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    atomic::write_with(&path, |out| io::copy(&mut response.into_body().into_reader(), out).map(drop))?;
    Ok(path)
}
