<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="1" errors="0" skipped="1" time="1.728" name="gate">
    <testcase classname="mlp" name="check:mlp" time="1.304">
      <failure message="the delivered bytes differ from rules/mlp.lock; the first changed stage is mlp/graph">check:mlp FAILED: the delivered bytes differ from rules/mlp.lock; the first changed stage is mlp/graph
  mlp.ipupkg: 5ae9ced38f53 -&gt; 255e53da4017
  modelled cycles: 20,882 -&gt; 23,670 (+2,788, +13.35%)
  peak tile bytes: 60,384 -&gt; 61,792 (+1,408, +2.33%)
  changed stages: graph, plan, expand, place, schedule, package
  To see what differs, run `doit compare:mlp base=REVISION`, or report:mlp with the same base. To accept it, run `doit lock:mlp` and commit the file.</failure>
    </testcase>
    <testcase classname="mlp" name="repro:mlp" time="0.0">
      <skipped message="the rule opts out, with repro = false in [gate]">repro:mlp skipped: the rule opts out, with repro = false in [gate]</skipped>
    </testcase>
    <testcase classname="mlp" name="validate:mlp" time="0.424">
      <system-out>validate:mlp passed: judged now
  mlp/validate: passed
  lowest cosine 1.000000 on seed 1003 (at least 0.9999 needed), largest relative error 0.0008382 on seed 1003 (at most 0.01556 allowed), largest absolute error 0.0007111, over 4 inputs</system-out>
    </testcase>
  </testsuite>
</testsuites>
