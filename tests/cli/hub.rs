//! Downloads, from stand-ins for the hub and its storage on this machine.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread::JoinHandle;

use crate::sandbox::{Sandbox, finish};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The SHA-256 of `{}`, from `sha256sum`.
const DIGEST: &str = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";

/// Sends each reply to one request. Returns its address, and then the requests in lower case.
fn serve(replies: Vec<String>) -> (String, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |reply: String| {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let request: Vec<_> = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        stream.get_mut().write_all(reply.as_bytes()).unwrap();
        // The client hangs up first, so that a reply that is too short stalls.
        let _ = stream.fill_buf();
        request.join("\n").to_lowercase()
    };
    (address, std::thread::spawn(move || replies.into_iter().map(answer).collect()))
}

fn reply(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

fn train(sandbox: &Sandbox, endpoint: &str) -> Command {
    let mut command = sandbox.d2hu("train data --model double-unet-plus --encoder-weights timm/x");
    command.env("HF_ENDPOINT", endpoint).env("NO_PROXY", "*").env_remove("HF_HUB_OFFLINE");
    command
}

#[test]
fn a_stalled_changed_or_foreign_download_is_not_cached() {
    let sandbox = Sandbox::with_data();
    for (reply, words) in [
        (reply(200, "", "{ }").replace("{ }", "{"), "timed out"),
        (reply(200, &format!("X-Linked-Etag: \"{DIGEST}\"\r\n"), "{ }"), "checksum"),
        (reply(200, "", "<html>Sign in</html>"), "something else than config.json"),
    ] {
        let (endpoint, hub) = serve(vec![reply]);
        let error = finish(train(&sandbox, &endpoint).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"), 1).err;
        assert!(error.contains(words), "{error}");
        hub.join().unwrap();
        assert!(!sandbox.path(".hub/hub/models--timm--x").exists());
    }
}

#[test]
fn the_token_goes_to_the_hub_alone_and_the_file_into_its_cache() {
    let sandbox = Sandbox::with_data();
    fs::write(sandbox.fresh("xdg/huggingface/token"), "made-up\n").unwrap();
    let (storage, stored) = serve(vec![reply(200, "", "{}")]);
    let found = format!("Location: {storage}/blob\r\nX-Repo-Commit: {COMMIT}\r\nX-Linked-Etag: \"{DIGEST}\"\r\n");
    let (endpoint, hub) =
        serve(vec![reply(307, "Location: /renamed\r\n", ""), reply(302, &found, ""), reply(404, "", "")]);
    let mut command = train(&sandbox, &endpoint);
    finish(command.env_remove("HF_HOME").env("XDG_CACHE_HOME", sandbox.path("xdg")).env("HF_TOKEN", ""), 1);
    assert!(hub.join().unwrap().iter().all(|request| request.contains("authorization: bearer made-up")));
    assert!(!stored.join().unwrap()[0].contains("authorization"));
    let model = "xdg/huggingface/hub/models--timm--x";
    assert_eq!(sandbox.text(&format!("{model}/refs/main")), COMMIT);
    assert_eq!(sandbox.text(&format!("{model}/snapshots/{COMMIT}/config.json")), "{}");

    let (endpoint, hub) = serve(vec![reply(404, "", "")]);
    finish(train(&sandbox, &endpoint).env("HF_TOKEN", "made-up").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), 1);
    assert!(!hub.join().unwrap()[0].contains("authorization"));
}
