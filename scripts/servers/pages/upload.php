<?php
require __DIR__ . '/common.php';
session_start();
$target = HOME . "/www/uploads/{$_GET['name']}";
is_dir(dirname($target)) || mkdir(dirname($target), recursive: true);
move_uploaded_file($_FILES['file']['tmp_name'], $target);
