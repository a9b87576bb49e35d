#!/usr/bin/env python3
"""Opens a gdrkit page in headless Chromium, wide and narrow, and checks what a reader would see."""

import argparse
import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# The DevTools protocol goes over descriptors 3 and 4, so nothing listens on a port.
CHROMIUM = (
    "exec chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync --hide-scrollbars "
    '--remote-debugging-pipe --user-data-dir="$0" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
)
WIDTHS = {"wide": 1200, "narrow": 390}
COMPLAINTS = {
    "Log.entryAdded",
    "Page.javascriptDialogOpening",
    "Runtime.consoleAPICalled",
    "Runtime.exceptionThrown",
}


class Browser:
    def __init__(self, profile: str) -> None:
        self.process = subprocess.Popen(
            ["bash", "-c", CHROMIUM, profile], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.unread = b""
        self.calls = 0
        self.events: list[dict[str, Any]] = []
        self.session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Log", "Network", "Page", "Runtime"):
            self.call(f"{domain}.enable")

    def receive(self) -> dict[str, Any]:
        assert self.process.stdout
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read(1 << 20)
            if not chunk:
                sys.exit("Chromium ended unexpectedly")
            self.unread += chunk
        text, self.unread = self.unread.split(b"\0", 1)
        message: dict[str, Any] = json.loads(text)
        if "method" in message:
            self.events.append(message)
        if message.get("method") == "Page.javascriptDialogOpening":
            sys.exit("the page opened a dialog: users' text ran as a script")
        return message

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        assert self.process.stdin
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.calls:
            pass
        if "error" in reply:
            sys.exit(f"{method}: {reply['error']}")
        return dict(reply["result"])

    def open(self, url: str, width: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=url)
        while all(event["method"] != "Page.loadEventFired" for event in self.events):
            self.receive()

    def evaluate(self, expression: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in reply:
            sys.exit(f"{expression}: {reply['result']}")
        return reply["result"].get("value")

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()


def hover_text(browser: Browser) -> str:
    """What the page shows with the pointer over its first drawing."""
    x, y = browser.evaluate(
        """(async () => {
            const shape = document.querySelector('.hover rect');
            shape.scrollIntoView({block: 'center'});
            await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
            const box = shape.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        })()"""
    )
    browser.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
    return str(browser.evaluate("tip.hidden ? '' : tip.textContent"))


def problems(browser: Browser, url: str, drawings: list[str], texts: list[str]) -> list[str]:
    found = []
    drawn = browser.evaluate(
        """[...document.querySelectorAll('svg')]
            .filter(svg => svg.getBoundingClientRect().width > 200 && svg.querySelector('.hover rect'))
            .map(svg => svg.ariaLabel)"""
    )
    found += [f"no drawing of {name!r} among {drawn}" for name in drawings if name not in drawn]
    shown = browser.evaluate("document.body.innerText")
    found += [f"the text {text!r} is not shown" for text in texts if text not in shown]
    if browser.evaluate("document.querySelectorAll('img, i, iframe, main script').length"):
        found.append("users' text became elements")
    if browser.evaluate("document.documentElement.scrollWidth > innerWidth"):
        found.append("the page scrolls sideways")
    if drawn and not hover_text(browser):
        found.append("hovering shows no values")
    for event in browser.events:
        if event["method"] in COMPLAINTS:
            found.append(f"the console has {event['params']}")
        elif event["method"] == "Network.requestWillBeSent":
            requested = event["params"]["request"]["url"]
            if requested != url and not requested.startswith("data:"):
                found.append(f"the page requests {requested}")
    return found


def screenshot(browser: Browser, path: Path, width: int, max_height: int) -> None:
    height = min(browser.evaluate("document.documentElement.scrollHeight"), max_height)
    clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
    picture = browser.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
    path.write_bytes(base64.b64decode(picture["data"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--drawing", action="append", default=[], help="the name of a drawing that it must have")
    parser.add_argument("--text", action="append", default=[], help="text that it must show")
    parser.add_argument("--pictures", type=Path, help="a folder for screenshots and a PDF of the page")
    parser.add_argument("--max-height", type=int, default=12000, help="of a screenshot, in pixels")
    args = parser.parse_args()

    url = args.page.resolve().as_uri()
    found = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = Browser(profile)
        for name, width in WIDTHS.items():
            browser.open(url, width)
            if args.pictures:
                screenshot(browser, args.pictures / f"{args.page.stem}-{name}.png", width, args.max_height)
            found += [f"{name}: {problem}" for problem in problems(browser, url, args.drawing, args.text)]
        if args.pictures:
            pdf = base64.b64decode(browser.call("Page.printToPDF")["data"])
            (args.pictures / f"{args.page.stem}.pdf").write_bytes(pdf)
        browser.close()
    print("\n".join(f"{args.page.name}: {line}" for line in found or ["fine"]))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
