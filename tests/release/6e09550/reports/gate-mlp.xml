<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="1" errors="0" skipped="1" time="1.83" name="gate">
    <testcase classname="mlp" name="check:mlp" time="1.453">
      <failure message="the delivered bytes differ from rules/mlp.lock; the first changed stage is mlp/graph">check:mlp FAILED: the delivered bytes differ from rules/mlp.lock; the first changed stage is mlp/graph
  mlp.ipupkg: fb582468ebc6 -&gt; 0b31639ea687
  modelled cycles: 20,214 -&gt; 23,070 (+2,856, +14.13%)
  peak tile bytes: 60,384 -&gt; 61,792 (+1,408, +2.33%)
  changed stages: graph, plan, expand, place, schedule, package
  To see what differs, run `doit compare:mlp base=REVISION`. To accept it, run `doit lock:mlp` and commit the file.</failure>
    </testcase>
    <testcase classname="mlp" name="repro:mlp" time="0.0">
      <skipped message="the rule opts out, with repro = false in [gate]">repro:mlp skipped: the rule opts out, with repro = false in [gate]</skipped>
    </testcase>
    <testcase classname="mlp" name="validate:mlp" time="0.377">
      <system-out>validate:mlp passed: judged now
  mlp/validate: passed
  lowest cosine 1.000000 on seed 1003 (at least 0.9999 needed), largest absolute error 0.0007113, over 4 inputs</system-out>
    </testcase>
  </testsuite>
</testsuites>
