<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="2" errors="0" skipped="1" time="1.447" name="gate">
    <testcase classname="unsteady" name="check:unsteady" time="0.0">
      <skipped message="the rule opts out, with check = false in [gate]">check:unsteady skipped: the rule opts out, with check = false in [gate]</skipped>
    </testcase>
    <testcase classname="unsteady" name="repro:unsteady" time="1.438">
      <failure message="the first stage that diverged is unsteady/random">repro:unsteady FAILED: the first stage that diverged is unsteady/random
  From this build's output, which ran just now, to the second build's:
  random:
    16 of 16 bytes differ, first at offset 0 (0x6d -&gt; 0x20)
    -b'm\xdd,\xa7\x9a\xc1 \xf3\xb2\x18\xd7\x7f\xa0\x06e9'
    +b' \x89\x1eY\x86%`\x1f\xfc\r_a\xd9\xa7~\xeb'</failure>
    </testcase>
    <testcase classname="unsteady" name="validate:unsteady" time="0.009">
      <failure message="unsteady/test failed">validate:unsteady FAILED: unsteady/test failed
  unsteady/test: FAILED
  `sh -c 'echo The card disagrees.; exit 1'` exited with status 1.
  The card disagrees.</failure>
    </testcase>
  </testsuite>
</testsuites>
