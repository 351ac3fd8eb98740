"""Runs the doctor's checks in order, and gathers their findings. This process opens no device.

The sampler and then the trainer each get a process, with the devices and the variables that the run
would give them. So a crash or a hang costs only the rest of that one's checks.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunix_broker.store.database import DATABASE_FILE
from tunix_common.cloud_storage import is_in_bucket, open_folder
from tunix_common.config import load_run_file
from tunix_common.doctor.findings import LESS_MEMORY, REPORT_IT, CheckJournal, Finding
from tunix_common.errors import InputError
from tunix_common.models.config import check_context, read_model_config
from tunix_common.models.hub import model_folder, pinned
from tunix_console.doctor.stage import JOURNAL, ORDERS
from tunix_console.local.accelerators import Machine, check_usable, find_machine
from tunix_console.local.devices import DeviceLayout, choose_devices
from tunix_console.local.processes import service_environment
from tunix_sampler.engines.registry import check_installed
from tunix_sampler.weights.join_check import TOLERANCES

# With these, `choose_devices` fits one sampler to all of a machine's devices.
_ONE_SAMPLER = [
    "train.steps=0",
    "devices=auto",
    "sampler.replicas=1",
    "sampler.tensor_parallel=null",
]


class Examination:
    """The doctor's work on one machine. With several hosts, each has one, and all run together."""

    def __init__(
        self,
        run_file: Path,
        overrides: Sequence[str],
        host: int | None,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        """With `host`, the trainer takes all the devices, as under `tunixctl serve`.

        Without, they are divided as under `tunixctl train`. `timeout` is each check's, in seconds.
        """
        if load_run_file(run_file, overrides).train.steps == 0:  # It would be given no trainer.
            overrides = [*overrides, "train.steps=1"]
        self.config = load_run_file(run_file, overrides)
        self.findings: list[Finding] = []
        self._run_file, self._overrides = run_file, overrides
        self._host, self._timeout, self._say = host, timeout, say
        hosts = self.config.train.hosts
        if host is None and hosts > 1:
            raise InputError(
                f"train.hosts is {hosts}, so run this on each host, with its --host-index. To check "
                "this machine alone, add train.hosts=1."
            )
        if host is not None and host >= hosts:
            raise InputError(f"--host-index: {host} is not below train.hosts ({hosts}).")

    def run(self) -> None:
        """Whatever goes wrong becomes a finding, so that there is always a report."""
        check = "devices"
        try:
            machine = find_machine()
            check_usable(machine)
            check = "model"
            self._fetch_model()
            check = "doctor"
            self._check_on(machine)
        except Exception as error:
            self.findings.append(Finding.from_error(check, error))
        except KeyboardInterrupt:
            self.findings.append(Finding("doctor", "FAIL", "it was stopped before its end"))

    def _fetch_model(self) -> None:
        """At the commit that the run would use, which the report then shows."""
        self._say("fetching the model")
        if (model := self._pinned_model()) != self.config.model:
            self._overrides = [*self._overrides, f"model={model}"]
            self.config = load_run_file(self._run_file, self._overrides)
        check_context(self.config)
        read_model_config(model_folder(self.config.model, weights=True))

    def _pinned_model(self) -> str:
        if not (self.config.run_dir / DATABASE_FILE).exists():
            return pinned(self.config.model)
        # Imported here, since the trainer's image has no run folder, and none of the store's packages.
        from tunix_broker.store.resuming import pinned_model

        return pinned_model(self.config)

    def _check_on(self, machine: Machine) -> None:
        layout = self._layout(machine)
        measured = self._check_trainer(machine, layout, self._check_sampler(machine, layout))
        if measured.get("chip"):
            if not self._host:
                self._stage("plan", "step", {"JAX_PLATFORMS": "cpu"}, measured)
        elif measured:
            text = "`tunixctl plan` has no model of these devices"
            self.findings.append(Finding("step", "note", text))

    def _layout(self, machine: Machine) -> DeviceLayout:
        whole = DeviceLayout(f"this host has {machine.describe(len(machine.units))} of its own")
        try:
            layout = choose_devices(self.config, machine) if self._host is None else whole
        except InputError as error:
            # Each side alone may still fit, and its checks are worth having.
            self.findings.append(Finding.from_error("devices", error))
            return whole
        self.findings.append(Finding("devices", "note", layout.summary))
        return layout

    def _check_sampler(self, machine: Machine, layout: DeviceLayout) -> list[Any]:
        """Returns the replies that the trainer is to score."""
        config = self.config
        if not config.needs_sampler:
            self.findings.append(Finding("sampler", "skip", "this run samples nothing"))
            return []
        try:
            if self._host is not None:
                layout = replace(layout, sampler_settings=self._sampler_on_this_host(machine))
            check_installed(config)
        except InputError as error:
            # The run's samplers have machines and an image of their own, so it is no fault here.
            is_fault = self._host is None
            self.findings.append(Finding("sampler", "FAIL" if is_fault else "skip", str(error)))
            return []
        usual = "bfloat16" if machine.has_bfloat16 else "float32"
        precision = usual if config.precision == "auto" else config.precision
        facts = self._stage(
            "sampler",
            "sampler",
            layout.samplers[0] if layout.samplers else layout.trainer,
            {"host": self._host or 0, "precision": precision},
            [f"sampler.{key}={value}" for key, value in layout.sampler_settings.items()],
            config.sampler.python,
        )
        return list(facts.get("replies", []))

    def _sampler_on_this_host(self, machine: Machine) -> Mapping[str, int]:
        """The settings with which a sampler fits one of the trainer's hosts. Raises if none does."""
        engine = self.config.sampler.engine
        elsewhere = "To check it, run the doctor on a machine of its own, without --host-index."
        if "proxy" in os.environ.get("JAX_PLATFORMS", ""):
            raise InputError(f"No sampler runs under Pathways. {elsewhere}")
        if engine != "jax":
            raise InputError(f"The `{engine}` engine does not run on a trainer's host. {elsewhere}")
        alone = load_run_file(self._run_file, [*self._overrides, *_ONE_SAMPLER, "train.hosts=1"])
        return choose_devices(alone, machine).sampler_settings

    def _check_trainer(
        self, machine: Machine, layout: DeviceLayout, replies: list[Any]
    ) -> dict[str, Any]:
        """Returns the time of a micro-batch and the devices that took it, if it got that far."""
        platform = None if machine.platform == "cpu" else machine.platform
        location = self.config.checkpoint_dir
        scratch = f"{location.rstrip('/')}/doctor-{secrets.token_hex(6)}"
        parents = [] if is_in_bucket(location) else Path(scratch).parents
        new = [parent for parent in parents if not os.path.exists(parent)]
        orders = {
            "host": self._host or 0,
            "platform": platform,
            "sampler_bytes": layout.sampler_bytes,
            "scratch": scratch,
            "replies": replies,
            "tolerances": TOLERANCES,
        }
        try:
            return self._stage("trainer", "devices", layout.trainer, orders)
        finally:
            if not self._host:  # All hosts wrote to host 0's.
                self._remove(scratch, new)

    def _remove(self, scratch: str, parents: Sequence[Path]) -> None:
        """`parents` were made for it. They stay if anything else has come into them."""
        try:
            if (folder := open_folder(scratch)).exists():
                folder.rmtree()
        except Exception as error:  # A bucket's client has errors of its own.
            cure = f"If {scratch} exists, delete it. A run must be able to delete its checkpoints."
            self.findings.append(Finding.from_error("checkpoint", error, cure))
        for parent in parents:
            with contextlib.suppress(OSError):
                parent.rmdir()

    def _stage(
        self,
        stage: str,
        first_check: str,
        variables: Mapping[str, str],
        orders: Mapping[str, Any],
        settings: Sequence[str] = (),
        python: Path | None = None,
    ) -> dict[str, Any]:
        """Runs a function of `stage.py` in a process, takes its findings, and returns its facts."""
        run = {"run_file": str(self._run_file), "overrides": [*self._overrides, *settings]}
        with tempfile.TemporaryDirectory(prefix="tunix-doctor-") as folder:
            Path(folder, ORDERS).write_text(json.dumps({"stage": stage, **run, **orders}))
            journal = CheckJournal(Path(folder, JOURNAL))
            child = subprocess.Popen(
                [python or sys.executable, "-P", "-m", "tunix_console.doctor.stage", folder],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=service_environment() | dict(variables),
                process_group=0,
            )
            try:
                status = self._follow(stage, child, journal)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # An engine has children of its own.
                child.communicate()
                self.findings += journal.findings
            if status != 0:
                check = journal.begun[-1] if journal.begun else first_check
                self.findings.append(self._lost(stage, check, status))
            return journal.facts

    def _follow(
        self, stage: str, child: subprocess.Popen[bytes], journal: CheckJournal
    ) -> int | None:
        """Returns the exit status, or None if a check has outlasted the timeout."""
        seen: list[str] = []
        deadline = time.monotonic() + self._timeout
        while child.poll() is None and time.monotonic() < deadline:
            if (begun := journal.begun) != seen:
                if begun[-1:] != seen[-1:]:
                    self._say(f"checking `{begun[-1]}` in the {stage}'s process")
                seen, deadline = begun, time.monotonic() + self._timeout
            time.sleep(0.1)
        return child.returncode

    def _lost(self, stage: str, check: str, status: int | None) -> Finding:
        cure = f"Its last output is above this report. {REPORT_IT}"
        if status is None:
            fate = f"made no progress for {self._timeout:g} s, and was ended"
            cure = "If it is only slow, raise --timeout."
        elif status < 0:
            fate = f"was killed by {signal.Signals(-status).name}"
        else:
            fate = f"exited with status {status}"
        if status == -signal.SIGKILL:
            cure = f"The host may have run out of memory. {LESS_MEMORY}"
        elif self.config.train.hosts > 1:
            cure = f"Read the other hosts' reports: one that fails takes the rest with it. {cure}"
        return Finding(check, "FAIL", f"the {stage}'s process {fate}", cure)
