"""One trial: run the job, break something, sweep, run it again if need be, and judge."""

import json
import re
import time

from chaos import checks, faults, ranks
from chaos.setting import Setting
from chaos.sites import marked_processes

# Beyond the fault's own length, on a machine that runs many trials at once.
_HANG_S = 420
_ORPHANS_S = 180
_UNEQUIPPED_S = 300  # for which a pod waits to be sent its work


class Hang(Exception):
    pass


def _wait(condition, limit_s, what, every_s=0.25):
    deadline = time.monotonic() + limit_s
    while not (found := condition()):
        if time.monotonic() > deadline:
            if what:
                raise Hang(f"{what} took over {limit_s:.0f} s")
            break
        time.sleep(every_s)
    return found


class Trial(Setting):
    def run(self):
        """The outcome is `survived`, `named`, `adopted`, `finished alone`, `rerun` or `missed`."""
        self.problems, self.facts = [], {"outcome": "hung"}
        with self:
            self.prepare()
            try:
                self._play()
            except Hang as error:
                self.problems.append(str(error))
            if self.problems:
                self._keep_evidence()
        return {**self.facts, "problems": list(dict.fromkeys(self.problems))}

    def _play(self):
        scenario = self.scenario
        plan = self._finish(self.command("plan"))
        assert plan["status"] == "completed", plan
        self.driver = self.deploy() if scenario.fault == "kill worker" else self.command("run")
        struck = scenario.fault != "none" and self._strike()
        result = self._finish(self.driver)
        self.driver.close()
        self.facts |= {"outcome": self._judge(result) if struck else "missed"}
        self.facts["error"] = result.get("error")
        if not struck and result["status"] != "completed":
            self.problems.append(f"with no fault: {result}")
        finished = result["status"] == "completed"
        if result["status"] == "killed" or (scenario.fault.endswith("server") and not finished):
            finished = self._go_on_without_a_flow()
        self.problems += checks.data(self, finished)
        self.succeed("sweep")
        self._check_the_end(finished)
        if not finished:
            self.succeed("run")
            self.problems += checks.data(self, True)
            self._check_the_end(True)

    def _finish(self, command):
        _wait(command.ended, _HANG_S, "a command", 0.5)
        return command.result()

    def succeed(self, name):
        if (result := self._finish(self.command(name)))["status"] != "completed":
            self.problems.append(f"a later `{name}` did not complete: {result.get('error')}")

    def _moment_has_come(self):
        phase, moment = self.scenario.phase, self.scenario.moment
        if phase == "start":
            return any("NODESTAGE_RUN" in env for _, env in marked_processes(self).values())
        if phase == "staging":
            return self.gates["source"].sent_bytes > moment * self.source_bytes
        if self.scenario.trainer:
            step = max(map(checks.step_of, self.commits()), default=0)
            return step > (moment * 80 if phase == "training" else 100)
        return self.step > (moment * (ranks.STEPS - 4) if phase == "training" else ranks.STEPS - 1)

    def _strike(self):
        scenario, ended = self.scenario, self.driver.ended
        slow = scenario.phase == "start" or scenario.trainer or scenario.fault == "kill worker"
        _wait(lambda: self._moment_has_come() or ended(), _HANG_S, "the run", 0.5 if slow else 0.1)
        time.sleep(scenario.moment * 100 % 1 * (1.0 if scenario.phase == "start" else 0.2))
        _wait(lambda: faults.victims(self) != [] or ended(), _HANG_S, "the run")
        self.saved_step = 0
        if scenario.phase in ("training", "ending"):
            whole = (each for each in self.commits() if checks.has_every_shard(self, each))
            self.saved_step = max(map(checks.step_of, whole), default=0)
        self.starts_before = len(self.starts)
        if (pids := faults.victims(self)) == [] or ended():
            return False
        with faults.inject(self, pids):
            began = time.monotonic()
            if not scenario.needs_the_lab_alone:
                self.problems += checks.secrets(self)
            if not faults.is_instant(scenario):
                _wait(ended, scenario.lasts_s - (time.monotonic() - began), None)
            seconds = ended() and time.monotonic() - began
        self._finish(self.driver)
        self.facts["seconds"] = round(seconds or time.monotonic() - began, 1)
        return True

    def _judge(self, result):
        if result["status"] == "completed":
            return "survived"
        if result["status"] == "killed" and self.scenario.fault in ("kill flow", "kill worker"):
            return "rerun"
        error = result.get("error") or ""
        if result["status"] != "failed" or not re.search(faults.cause(self), error, re.DOTALL):
            self.problems.append(f"the cause is not named: {result['status']}: {error}")
        elif faults.must_be_survived(self.scenario):
            self.problems.append(f"it should have been survived: {error}")
        return "named"

    def _go_on_without_a_flow(self):
        """True if the job is finished by the end of it."""
        training = self.starts_before > 0
        if self.scenario.adopt:
            self.succeed("run")
            if training and self.facts["outcome"] == "rerun":
                self.facts["outcome"] = "adopted"
        else:
            early = (self.scenario.kind, self.scenario.phase) == ("kubernetes", "start")
            limit_s = _ORPHANS_S + _UNEQUIPPED_S * early
            _wait(lambda: not marked_processes(self), limit_s, "ending with no flow", 1)
            results = map(json.loads, self.stored("records", ".result.json").values())
            if not any(result["status"] == "completed" for result in results):
                self.problems += ["training did not go on without its flow"] * training
                return False
            if self.facts["outcome"] == "rerun":
                self.facts["outcome"] = "finished alone"
        if training and len(self.starts) > 1:
            self.problems.append("training was started again, though only its flow was lost")
        return True

    def _check_the_end(self, finished):
        _wait(lambda: not any(checks.leftovers(self, finished)), 20, None, 2)
        self.problems += [*checks.leftovers(self, finished), *checks.checkpoints(self)]
        self.problems += checks.secrets(self)
        if not finished:
            return
        if self.scenario.trainer and self.scenario.fault == "none":
            self.campaign.trainer_weights = checks.final_weights(self)
        self.problems += checks.weights(self)
        if "seconds" in self.facts and any(
            start < self.saved_step for start in self.starts[self.starts_before :]
        ):
            self.problems.append(f"step {self.saved_step} was committed; starts: {self.starts}")

    def _keep_evidence(self):
        kept = checks.files_under(*self.site.mailboxes(self)) | self.stored("records")
        kept |= self.stored("logs")
        text = b"\n".join(b"== %s\n%s" % (name.encode(), kept[name]) for name in sorted(kept))
        (self.folder / "evidence.txt").write_bytes(text)
